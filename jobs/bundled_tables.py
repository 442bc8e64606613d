"""Write the bundled data files that come from libraries too slow to import in every process.

Importing librosa would take 1 s per decoder, and onnx 0.5 s per worker. Tests compare the files with the
libraries' output.
"""

from pathlib import Path

import librosa
import numpy as np
import onnx

from earsift.audio.features.frames import FRAME_SETTINGS

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "pipeline" / "earsift" / "bundled"

if __name__ == "__main__":
    filters = librosa.filters.mel(
        sr=FRAME_SETTINGS.sample_rate, n_fft=FRAME_SETTINGS.fft_size, n_mels=FRAME_SETTINGS.band_count
    )
    np.save(BUNDLED_DIRECTORY / "mel_filters.npy", filters)
    (BUNDLED_DIRECTORY / "onnx.descriptor").write_bytes(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
