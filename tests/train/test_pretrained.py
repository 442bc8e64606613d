"""The pretrained expert, on a small Whisper with random weights that the reference library builds."""

import csv
import dataclasses
import sys

import librosa
import numpy as np
import pytest

from earsift import UsageError, load_model, run, train
from earsift.audio.features.spectrum import compute_log_mel
from earsift.commands.train.neural.pretrained import load_encoder
from earsift.models.neural.whisper import compute_whisper_input
from tests.support import NEURAL_SKIP_REASON

torch = pytest.importorskip("torch", reason=NEURAL_SKIP_REASON)


@pytest.fixture(scope="module")
def reference():
    from transformers import WhisperConfig, WhisperModel

    torch.manual_seed(0)
    sizes = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48, "init_std": 0.1}
    decoder_sizes = {"decoder_layers": 0, "decoder_attention_heads": 1}
    return WhisperModel(WhisperConfig(d_model=32, **sizes, **decoder_sizes)).half().float().eval()


@pytest.fixture(scope="module")
def whisper_directory(reference, tmp_path_factory):
    path = tmp_path_factory.mktemp("whisper")
    reference.save_pretrained(path)
    return str(path)


@pytest.fixture(scope="module")
def model_file(data_directory, whisper_directory, tmp_path_factory, client):
    out = tmp_path_factory.mktemp("model") / "a.model"
    settings = {"kinds": ["pretrained"], "pretrained": whisper_directory}
    train(data_directory / "clips" / "gender.csv", method="fused", settings=settings, out=out, client=client)
    return out


def test_encoder_matches_transformers(reference, whisper_directory):
    inputs = np.random.default_rng(0).normal(size=(80, 3000)).astype(np.float32)
    with torch.no_grad():
        expected = reference.encoder(torch.from_numpy(inputs)[None]).last_hidden_state[0]
        last_hidden_state = load_encoder(whisper_directory).compute_hidden_states(inputs)[-1]
        actual = reference.encoder.layer_norm(torch.from_numpy(last_hidden_state))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("frequency_hz", [440, 1500, 5000])
def test_tone_maps_to_whisper_band(frequency_hz):
    frames = compute_log_mel(np.sin(2 * np.pi * frequency_hz * np.arange(8000) / 16_000))
    centers_hz = librosa.mel_frequencies(82, fmax=8000)[1:-1]
    expected_band = np.abs(centers_hz - frequency_hz).argmin()
    actual_band = compute_whisper_input(frames, 80).mean(axis=1).argmax()
    assert abs(actual_band - expected_band) <= 1


def test_saved_model_includes_encoder(model_file, data_directory):
    model = load_model(model_file)
    rows = csv.DictReader((data_directory / "clips" / "gender.csv").read_text().splitlines())
    is_correct = [model.predict(data_directory / "clips" / row["path"]).label == row["label"] for row in rows]
    assert np.mean(is_correct) > 0.85


def test_job_resolves_relative_encoder_path(data_directory, whisper_directory, tmp_path):
    (tmp_path / "whisper").symlink_to(whisper_directory)
    settings = "settings = {kinds = ['pretrained'], pretrained = 'whisper'}"
    labels = data_directory / "clips/gender.csv"
    job = f"[train]\nlabels = '{labels}'\nmethod = 'fused'\nout = 'a.model'\n{settings}"
    (tmp_path / "job.toml").write_text(job)
    run(tmp_path / "job.toml", workers=1)
    assert load_model(tmp_path / "a.model").encoder.experts[0].encoder.layer_count == 2


def test_missing_encoder_weight_raises(model_file):
    model = load_model(model_file)
    (expert,) = model.encoder.experts
    truncated = dataclasses.replace(
        expert.encoder, names=expert.encoder.names[:-1], weights=expert.encoder.weights[:-1]
    )
    encoder = dataclasses.replace(model.encoder, experts=(dataclasses.replace(expert, encoder=truncated),))
    with pytest.raises(UsageError):
        dataclasses.replace(model, encoder=encoder).check()


def test_loading_without_pytorch_raises(model_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError, match=r"earsift\[neural\]"):
        load_model(model_file)


@pytest.mark.slow
def test_teacher_changes_network_and_is_not_saved(data_directory, whisper_directory):
    settings = {
        "kinds": ["convnet"],
        "channels": [4, 4, 8, 16],
        "networks": 1,
        "epochs": 0.5,
        "pretrained": whisper_directory,
    }
    baseline, distilled = (
        train(
            data_directory / "clips" / "labels.csv",
            method="fused",
            settings=settings | {"teacher": teacher},
            workers=1,
        )
        for teacher in (False, True)
    )
    assert distilled.name != baseline.name
    assert [type(expert).__name__ for expert in distilled.encoder.experts] == ["ActivityNet"]
    assert distilled.card["scores"]["balanced_accuracy"] > 0.7


@pytest.mark.parametrize(("config", "pattern"), [(None, "config.json"), ('{"model_type": "bert"}', "'bert'")])
def test_invalid_encoder_directory_raises(tmp_path, config, pattern):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UsageError, match=pattern):
        train("absent.csv", method="fused", settings={"kinds": ["pretrained"], "pretrained": str(tmp_path)})
