"""Inference with the convolutional network in ONNX Runtime.

A passage is a bounded-length interval of frames that a model scores as one input.
"""

import os
import pickle
import subprocess
import sys
from importlib.resources import files

import numpy as np
import onnx
import pytest
import scipy.signal
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from earsift import load_model
from earsift.models.neural.convnet import ConvNet, Convolution, normalize_input


def make_layer(rng, shape, stride=1, dilation=1, residual=False):
    kernel = rng.normal(size=shape) / np.sqrt(np.prod(shape[:3]))
    return Convolution(kernel, rng.normal(size=shape[3]), stride, dilation, residual)


def apply_reference_layer(values, layer):
    kernel_time_size, kernel_bands, input_channels, output_channels = layer.kernel.shape
    kernel = np.zeros(
        ((kernel_time_size - 1) * layer.dilation + 1, kernel_bands, input_channels, output_channels)
    )
    kernel[:: layer.dilation] = layer.kernel
    time_padding = len(kernel) // 2
    band_padding = 0 if kernel_bands == values.shape[1] else kernel_bands // 2
    padded = np.pad(values, ((time_padding, time_padding), (band_padding, band_padding), (0, 0)))
    sums = np.dstack(
        [
            scipy.signal.correlate(padded, kernel[..., channel], "valid", "fft")
            for channel in range(output_channels)
        ]
    )
    rectified = np.maximum(sums[:: layer.stride, :: layer.stride] + layer.bias, 0)
    return rectified + values if layer.residual else rectified


@pytest.mark.parametrize("frame_count", [1, 2, 9, 16, 17, 131])
@pytest.mark.parametrize("seed", range(6))
def test_layers_match_scipy_correlation(seed, frame_count):
    rng = np.random.default_rng(seed)
    first_channels, second_channels, third_channels = rng.integers(1, 40, 3)
    layers = (
        make_layer(rng, (5, 5, 1, first_channels), stride=2),
        make_layer(rng, (3, 3, first_channels, first_channels), residual=True),
        make_layer(rng, (3, 1, first_channels, second_channels), stride=2),
        make_layer(rng, (1, 10, second_channels, third_channels)),
        make_layer(rng, (3, 1, third_channels, third_channels), dilation=4, residual=True),
    )
    network = ConvNet(layers, rng.normal(size=(third_channels, 3)), rng.normal(size=3))
    frames = rng.integers(0, 256, (frame_count, 40), dtype=np.uint8)
    hidden = normalize_input(frames)[:, :, None]
    for layer in layers:
        hidden = apply_reference_layer(hidden, layer)
    expected = hidden[:, 0] @ network.output_weights + network.output_bias
    # The last output column is the attention logit.
    np.testing.assert_allclose(network.run(frames).scores, expected[:, :2], atol=1e-3)


def test_encoding_is_independent_of_batch_and_pickling():
    rng = np.random.default_rng(0)
    model = load_model("content")
    passages = [rng.integers(100, 200, (length, 40), dtype=np.uint8) for length in (1000, 1, 37, 1000, 260)]
    batched = model.encoder.encode(passages)
    individual = [pickle.loads(pickle.dumps(model)).encoder.encode([passage])[0] for passage in passages]
    np.testing.assert_array_equal(batched, individual)


def test_descriptor_matches_onnx():
    """Later releases of onnx add fields, so the bundled descriptor may be a subset."""

    def list_fields(descriptor_bytes):
        messages = FileDescriptorProto.FromString(descriptor_bytes).message_type
        return {
            (message.name, field.name, field.number, field.type)
            for message in messages
            for field in message.field
        }

    bundled_fields = list_fields((files("earsift") / "bundled" / "onnx.descriptor").read_bytes())
    assert bundled_fields
    assert bundled_fields <= list_fields(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_onnx_runtime_has_no_telemetry_or_threads(tmp_path):
    script = """
import os, sys, numpy, earsift

def check_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1"

sys.addaudithook(check_import)
model = earsift.load_model("content")
thread_count = len(os.listdir("/proc/self/task"))
model.predict_frames(numpy.full((99, 40), 150, "uint8"))
assert "onnxruntime" in sys.modules and len(os.listdir("/proc/self/task")) <= thread_count
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())  # a device identifier would be written here


def test_input_is_gain_invariant():
    frames = np.random.default_rng(0).integers(0, 200, (30, 40), dtype=np.uint8)
    np.testing.assert_array_equal(normalize_input(frames), normalize_input(frames + 50))


@pytest.mark.parametrize("frame_count", [1, 16, 17, 512, 513, 1500])
def test_chunked_scores_have_one_row_per_16_frames(frame_count):
    noise = np.random.default_rng(0).integers(100, 200, (frame_count, 40), dtype=np.uint8)
    scores = load_model("content").encoder.network.score_in_chunks(noise, 0, frame_count)
    assert scores.shape == (np.ceil(frame_count / 16), 4)
