"""Print Silero VAD's throughput in audio seconds per second, including decoding and excluding start-up.

Usage: python silero.py MODEL DIRECTORY
"""

import sys
import time
from pathlib import Path

import av
import numpy as np
import onnxruntime

SAMPLE_RATE = 16_000
CHUNK_SAMPLES = 512
CONTEXT_SAMPLES = 64
MAX_AUDIO_S = 1500  # no further file is started after this much audio


def load_samples(path: Path) -> np.ndarray:
    """Return the mono samples at `path`, with shape (1, samples)."""
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    with av.open(str(path), "r") as container:
        blocks = [block for frame in container.decode(audio=0) for block in resampler.resample(frame)]
    return np.hstack([block.to_ndarray() for block in blocks])


def measure_throughput(model_path: str, directory: str) -> float:
    """Run the model on the files under `directory`, and return the audio seconds per second."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path, options)
    window_samples = CHUNK_SAMPLES + CONTEXT_SAMPLES
    start_time = time.perf_counter()
    audio_s = 0.0
    for path in sorted(Path(directory).rglob("*.*")):
        samples = load_samples(path)
        state = np.zeros((2, 1, 128), np.float32)
        for start in range(0, samples.shape[1] - window_samples, CHUNK_SAMPLES):
            window = samples[:, start : start + window_samples]
            _, state = session.run(None, {"input": window, "state": state, "sr": np.array(SAMPLE_RATE)})
        audio_s += samples.shape[1] / SAMPLE_RATE
        if audio_s > MAX_AUDIO_S:
            break
    return audio_s / (time.perf_counter() - start_time)


if __name__ == "__main__":
    print(measure_throughput(*sys.argv[1:]))
