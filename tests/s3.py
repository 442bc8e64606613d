"""A moto S3 server on the loopback interface."""

import uuid
from contextlib import contextmanager

import fsspec

from benchmarks.loopback import patch_s3_environment


@contextmanager
def start_s3_server():
    """Start an S3 server, point every S3 client at it, and yield its endpoint URL."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    try:
        with patch_s3_environment(endpoint):
            yield endpoint
    finally:
        server.stop()


def create_bucket():
    """Create a bucket with a unique name, and return its URI."""
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    fsspec.filesystem("s3").mkdir(bucket)
    return f"s3://{bucket}"
