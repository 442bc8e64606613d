"""Fixtures shared by all tests: real clips, small models, a Dask cluster and a loopback S3 server."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from tests.s3 import create_bucket, start_s3_server


@pytest.fixture(scope="session")
def data_directory():
    """Return the path of `tests/data`."""
    return Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def s3_endpoint():
    with start_s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket_url(s3_endpoint):
    """Return the URL of a new, empty bucket."""
    return create_bucket()


@pytest.fixture(scope="session")
def client(s3_endpoint):
    """Start a Dask cluster of two worker processes, which inherit the S3 server's environment variables."""
    from earsift.cluster.local_cluster import start_local_cluster

    with start_local_cluster(2) as dask_client:
        yield dask_client


@pytest.fixture(scope="session")
def clips(data_directory):
    """Return the sorted paths of the real clips, by label."""
    return {
        label: sorted((data_directory / "clips" / label).iterdir()) for label in ("speech", "music", "other")
    }


@pytest.fixture
def crawl(clips, tmp_path):
    """Create a directory with four clips of each label, which a test may modify."""
    directory = tmp_path / "crawl"
    directory.mkdir()
    for label, paths in clips.items():
        for index, path in enumerate(paths[:4]):
            shutil.copy(path, directory / f"{label}{index}{path.suffix}")
    return directory


@pytest.fixture(scope="session")
def relabeled_model():
    """Return the bundled `content` model with its labels rotated, so that only the encoder is shared."""
    from earsift import load_model

    model = load_model("content")
    return dataclasses.replace(model, labels=model.labels[1:] + model.labels[:1])


@pytest.fixture(scope="session")
def gmm_model(data_directory):
    """Train a two-component GMM for `content`, whose encoder differs from the bundled model's."""
    from earsift import train

    label_table = data_directory / "clips" / "labels.csv"
    return train(label_table, method="gmm", task="content", settings={"components": 2}, workers=1)
