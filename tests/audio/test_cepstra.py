"""MFCCs and their deltas, computed from quantized log-mel frames and compared with librosa."""

import librosa
import numpy as np
import pytest

from earsift.audio.decode.recording import decode_to_mono, load_frame_blocks
from earsift.audio.features.cepstra import CepstraSettings, compute_cepstra
from earsift.audio.features.frames import convert_levels_to_db
from earsift.audio.features.spectrum import apply_high_pass


@pytest.fixture(scope="module")
def speech_path(data_directory):
    return data_directory / "awkward/formats/speech_pcm_s16.wav"


@pytest.fixture(scope="module")
def frames(speech_path):
    return load_frame_blocks(speech_path)[0]


def append_deltas(mfcc, orders):
    rows = [mfcc]
    for _ in range(orders):
        rows.append(librosa.feature.delta(rows[-1], width=5, mode="nearest"))
    return np.vstack(rows).T


def test_default_cepstra_match_librosa(speech_path, frames):
    signal = np.concatenate(list(apply_high_pass(decode_to_mono(speech_path.read_bytes(), "speech"))))
    power = librosa.feature.melspectrogram(
        y=np.pad(signal, (512 - 408) // 2), sr=16_000, n_fft=512, win_length=408, hop_length=160,
        window="hamming", center=False, n_mels=40,
    )  # fmt: skip
    mfcc = librosa.feature.mfcc(S=librosa.power_to_db(power, amin=1e-10, top_db=None), n_mfcc=13)
    errors = compute_cepstra(frames, CepstraSettings()) - append_deltas(
        mfcc - mfcc.mean(axis=1, keepdims=True), 1
    )
    assert errors.shape[1] == 26  # 13 coefficients and their deltas
    assert errors.std(axis=0).max() < 0.17  # 0.5 dB quantization gives 0.5 / √12 after the orthonormal DCT
    assert np.abs(errors).max() < 0.8


@pytest.mark.parametrize(("count", "deltas", "bands", "stride"), [(13, 0, 40, 1), (20, 2, 30, 3)])
def test_uncentered_cepstra_match_librosa(frames, count, deltas, bands, stride):
    expected = append_deltas(
        librosa.feature.mfcc(S=convert_levels_to_db(frames)[:, :bands].T, n_mfcc=count), deltas
    )
    settings = CepstraSettings(count, deltas, centred=0, stride=stride, bands=bands)
    assert np.allclose(compute_cepstra(frames, settings), expected[::stride], atol=1e-3)


def test_cepstra_are_invariant_to_equalization(frames):
    gains = np.random.default_rng(0).integers(20, size=40, dtype=np.uint8)
    assert np.allclose(
        compute_cepstra(frames + gains, CepstraSettings()),
        compute_cepstra(frames, CepstraSettings()),
        atol=1e-2,
    )


def test_range_db_drops_quiet_frames():
    frames = np.repeat(np.array([200, 150, 130], np.uint8), 10)[:, None].repeat(40, axis=1)  # 0, -25, -35 dB
    assert len(compute_cepstra(frames, CepstraSettings(range_db=30))) == 20


def test_single_frame_gives_zero_features(frames):
    assert np.array_equal(compute_cepstra(frames[:1], CepstraSettings(deltas=2)), np.zeros((1, 39)))
