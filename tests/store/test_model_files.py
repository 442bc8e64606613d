"""Saving, loading and validating model files."""

import json
import random
import zipfile
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from earsift import UsageError, load_model, save_model
from earsift.estimators import KernelSVM
from earsift.models.base import Head
from earsift.models.schema import compute_hash, deserialize, make_key_metadata, register_schema, serialize
from earsift.store.models import write_serialized
from tests.releases import DATA, METHODS

RELEASE_MODELS = {name: DATA / "release-0.3.0" / f"{name}.model" for name in [*METHODS, "extended"]}
MODELS = {"content": "content", "gender": "gender", **RELEASE_MODELS}
for_each_model = pytest.mark.parametrize("location", MODELS.values(), ids=MODELS)


def test_save_load_round_trip(tmp_path, bucket_url):
    model = load_model(RELEASE_MODELS["fisher-svm"])
    save_model(model, f"{bucket_url}/a.model")
    loaded = load_model(f"{bucket_url}/a.model")
    assert (loaded.name, loaded.labels, loaded.card) == (model.name, model.labels, model.card)


@pytest.mark.parametrize("path", RELEASE_MODELS.values(), ids=RELEASE_MODELS)
def test_saved_bytes_match_release(path, tmp_path):
    save_model(load_model(path), tmp_path / "copy.model")
    assert (tmp_path / "copy.model").read_bytes() == path.read_bytes()


def test_schema_ignores_python_names_and_field_order():
    @register_schema("Example", ["first", "second"])
    @dataclass
    class Original:
        first: np.ndarray
        second: np.ndarray

    @register_schema("Example", ["first", "second"])
    @dataclass
    class Renamed:
        right: np.ndarray = field(metadata=make_key_metadata("second"))
        left: np.ndarray = field(metadata=make_key_metadata("first"))

    original = Original(np.zeros(2), np.ones(3))
    arrays = {}
    renamed = deserialize(serialize(original, arrays), arrays)
    assert isinstance(renamed, Renamed)
    assert renamed.left is original.first
    assert compute_hash(renamed) == compute_hash(original)


def test_schema_rejects_undeclared_rename():
    @dataclass
    class Renamed:
        left: int

    with pytest.raises(TypeError, match="first"):
        register_schema("Example", ["first"])(Renamed)


@dataclass
class CustomHead(Head):
    pass


@pytest.mark.parametrize(
    "make_value",
    [
        lambda model: KernelSVM().fit([[0], [1]], ["a", "b"]),
        lambda model: "content",
        lambda model: None,
        lambda model: model.head,
        lambda model: replace(model, head=CustomHead()),
        lambda model: replace(model, head=Head()),
        lambda model: replace(model, labels=model.labels[1:]),
    ],
    ids=["estimator", "name", "none", "head", "custom-dataclass", "custom-class", "inconsistent"],
)
def test_save_rejects_unloadable_value(make_value, tmp_path):
    path = tmp_path / "a.model"
    path.write_bytes(b"previous")
    with pytest.raises(UsageError, match="model"):
        save_model(make_value(load_model(RELEASE_MODELS["gmm"])), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"previous"]


@pytest.mark.parametrize("seed", range(40))
def test_corruption_is_rejected_or_harmless(tmp_path, seed):
    original_path = RELEASE_MODELS["fisher-svm"]
    content = bytearray(original_path.read_bytes())
    offset = random.Random(seed).randrange(len(content))
    if seed % 4 == 0:
        del content[offset:]
    else:
        content[offset] ^= 0xFF
    path = tmp_path / "a.model"
    path.write_bytes(content)
    try:
        name = load_model(path).name
    except UsageError:
        return
    assert name == load_model(original_path).name


@pytest.mark.parametrize(
    ("description", "pattern"),
    [({"format": 99}, "99"), ({"format": 1, "model": {"kind": "Popen", "fields": {}}}, r"a\.model")],
)
def test_newer_format_or_unknown_kind_is_rejected(tmp_path, description, pattern):
    with zipfile.ZipFile(tmp_path / "a.model", "w") as archive:
        archive.writestr("model.json", json.dumps(description))
    with pytest.raises(UsageError, match=pattern):
        load_model(tmp_path / "a.model")


def find_undetected_changes(model, generate_variants):
    """Replace each array of `model` with each of its variants, and return the paths that pass `check`."""
    arrays = {}
    tree = serialize(model, arrays)
    undetected_paths = []
    for path, array in arrays.items():
        for variant in generate_variants(array):
            try:
                deserialize(tree, arrays | {path: variant}).check()
            except UsageError:
                continue
            undetected_paths.append(path)
    return undetected_paths


@for_each_model
def test_check_rejects_non_finite_array(location):
    def generate_variants(array):
        if array.dtype.kind == "f":
            for value in (np.nan, np.inf):
                variant = array.copy()
                variant.flat[-1] = value
                yield variant

    assert find_undetected_changes(load_model(location), generate_variants) == []


@for_each_model
def test_check_rejects_truncated_array(location):
    def generate_variants(array):
        # An axis that shrinks to length 1 is broadcast, which a forward pass cannot detect.
        return [np.delete(array, 0, axis) for axis, length in enumerate(array.shape) if length > 2]

    # A kernel can have other sizes, and a forward pass does not read the arrays that only training needs.
    exempt_suffixes = (".kernel", ".background", ".kept_windows", ".kept_labels")
    undetected_paths = find_undetected_changes(load_model(location), generate_variants)
    assert [path for path in undetected_paths if not path.endswith(exempt_suffixes)] == []


@for_each_model
def test_check_rejects_mismatched_labels(location):
    model = load_model(location)
    for labels in (model.labels[1:], (*model.labels, "more"), model.labels[:1] * len(model.labels)):
        with pytest.raises(UsageError, match="labels"):
            replace(model, labels=labels).check()
    with pytest.raises(UsageError, match="extras"):
        replace(model, extras=(*model.extras, "more")).check()


@pytest.mark.parametrize(
    "change",
    [{"stride": 0}, {"stride": 1}, {"dilation": -1}, {"residual": True}, {"kernel": np.ones((3, 3, 5, 24))}],
)
def test_check_rejects_incompatible_layer(change):
    model = load_model("content")
    network, *other_experts = model.encoder.experts
    layers = list(network.layers)
    layers[1] = replace(layers[1], **change)
    encoder = replace(model.encoder, experts=(replace(network, layers=tuple(layers)), *other_experts))
    with pytest.raises(UsageError, match="layer"):
        replace(model, encoder=encoder).check()


def test_load_error_names_file_and_cause(tmp_path):
    model = load_model(RELEASE_MODELS["gmm"])
    path = tmp_path / "mine.model"
    calibration = replace(model.head.calibration, scale=float("inf"))
    for head, cause in [
        (replace(model.head, log_priors=np.full(3, np.nan)), "head.log_priors"),
        (replace(model.head, log_priors=np.zeros(2)), "shape"),
        (replace(model.head, calibration=calibration), "infinity"),
        (calibration, "head"),
    ]:
        write_serialized(str(path), replace(model, head=head))
        with pytest.raises(UsageError, match=f"mine.model.*{cause}"):
            load_model(path)
