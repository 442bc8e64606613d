"""Extending a trained model with corrections and new labels.

Extras are the probabilities that a model outputs besides those of its labels. `background` is the reference
sample: embeddings on which a correction's thresholds are fitted.
"""

import dataclasses

import numpy as np
import pytest

import earsift
from earsift.audio.decode.recording import load_frame_blocks
from earsift.models.neural.convnet import ConvNet
from earsift.models.neural.extension import EmbeddingWhitener, KernelCorrection, ReferenceSampleHead
from tests.support import read_rows_by_name


def write_corrections(directory, rows, name="content (1).csv"):
    """Write a table in the report's format. Each row is (path, label, predicted, checked)."""
    lines = [f'"{path}",,"0","{label}","{predicted}","{checked}"' for path, label, predicted, checked in rows]
    (directory / name).write_text("\n".join(["path,member,occurrence,label,predicted,checked", *lines]))
    return directory / name


def extend_model(directory, base, *examples, **options):
    rows = [(path, label, "", "yes") for path, label in examples]
    earsift.train(
        write_corrections(directory, rows), extend=base, out=directory / "new.model", workers=1, **options
    )
    return earsift.load_model(directory / "new.model")


@pytest.fixture(scope="module")
def content_model(clips):
    """Return the bundled model, with most of the test clips as its reference sample."""
    model = earsift.load_model("content")
    paths = [path for label_paths in clips.values() for path in label_paths]
    vectors = model.encoder.encode([load_frame_blocks(path)[0] for path in paths if "carlo" not in path.name])
    head = ReferenceSampleHead(**vars(model.head) | {"background": vectors.astype(np.float16)})
    return dataclasses.replace(model, head=head)


def test_new_label_is_learned(content_model, clips, tmp_path):
    speaker_paths = [path for path in clips["speech"] if "carlo" in path.name]
    model = extend_model(tmp_path, content_model, *((path, "carlo") for path in speaker_paths[1:]))
    assert (model.task, model.labels) == ("content", (*content_model.labels, "carlo"))
    assert (model.encoder_name, model.extras) == (content_model.encoder_name, content_model.extras)
    assert {model.predict(path).label for path in speaker_paths} == {"carlo"}
    for label_paths in clips.values():
        expected = content_model.predict(label_paths[0])
        actual = model.predict(label_paths[0])
        assert (actual.label, actual.extras) == (expected.label, expected.extras)
        assert actual.confidence == pytest.approx(expected.confidence, abs=0.02)


@pytest.mark.parametrize("base_name", ["content", "gender", "fused.model", "no network"])
def test_correction_survives_second_extension(base_name, data_directory, clips, tmp_path):
    if base_name == "no network":
        settings = {"kinds": ["texture"]}
        base = earsift.train(
            data_directory / "clips/gender.csv", method="fused", settings=settings, workers=1
        )
    elif base_name == "fused.model":
        base = earsift.load_model(data_directory / "release-0.2.0" / base_name)
    else:
        base = earsift.load_model(base_name)
    first_clip = clips["speech"][0]
    second_clip = clips["speech"][4]
    unrelated_clip = clips["music"][0]
    other_label = next(label for label in base.labels if label != base.predict(first_clip).label)
    first = extend_model(tmp_path, base, (first_clip, other_label.upper()))
    second = extend_model(tmp_path, first, (second_clip, "carlo"))
    assert (first.labels, second.labels) == (base.labels, (*base.labels, "carlo"))
    assert (second.task, second.only, second.extras) == (base.task, base.only, base.extras)
    assert second.predict(first_clip).label == other_label
    assert second.predict(second_clip).label == "carlo"
    assert second.predict(unrelated_clip).label == base.predict(unrelated_clip).label
    assert extend_model(tmp_path, second, (first_clip, "allison")).predict(first_clip).label == "allison"


def test_store_is_relabeled_from_vectors(content_model, crawl, tmp_path, monkeypatch):
    store = tmp_path / "store"
    clip = next(crawl.glob("music0.*"))
    earsift.classify(crawl, models=[content_model], store=store, keep="vectors", workers=1)
    model = extend_model(tmp_path, content_model, (clip, "jingle"))
    assert [row["label"] for row in model.segments(clip)] == ["jingle"]
    monkeypatch.setattr(ConvNet, "run_passages", lambda *_: pytest.fail("the network ran again"))
    earsift.classify(crawl, models=[model], store=store, workers=1)
    rows = read_rows_by_name(store)
    assert rows[clip.name]["content"] == "jingle"
    assert {row["content_model"] for row in rows.values()} == {model.name}


def test_unchecked_unedited_rows_are_skipped(content_model, clips, tmp_path):
    rows = [(clips["music"][0], "music", "music", "no"), (clips["music"][3], "Music", "music", "no")]
    with pytest.raises(earsift.UsageError, match="checked"):
        earsift.train(write_corrections(tmp_path, rows), extend=content_model, workers=1)
    rows += [(clips["other"][0], "anvil", "other", "no"), (clips["other"][9], "other", "other", "yes")]
    model = earsift.train(write_corrections(tmp_path, rows), extend=content_model, workers=1)
    counts_by_label = model.card["data"]["labels"]
    assert [label for label, counts in counts_by_label.items() if counts["recordings"]] == ["other", "anvil"]


def test_misspelled_label_warning(content_model, clips, tmp_path, caplog):
    extend_model(tmp_path, content_model, (clips["speech"][0], "speach"))
    assert any("'speach'" in line and "'speech'" in line for line in caplog.messages)


@pytest.mark.parametrize(
    ("label", "options", "pattern"),
    [
        ("other", {"settings": {"epochs": 3}}, "epochs"),
        ("other", {"settings": {"reach": 2}}, "reach"),
        ("other", {"preset": "paper"}, "preset"),
        ("Silence", {}, "'silence'"),
        ("other", {}, "missing"),
        ("anvil", {}, "'anvil'.*missing"),
    ],
)
def test_invalid_input_raises(tmp_path, label, options, pattern):
    with pytest.raises(earsift.UsageError, match=pattern):
        extend_model(tmp_path, "content", ("missing.mp3", label), **options)


def test_expert_shape_mismatch_raises(content_model, clips, tmp_path):
    model = extend_model(tmp_path, content_model, (clips["other"][0], "anvil"))
    (expert,) = model.head.experts
    truncated_head = dataclasses.replace(
        model.head, experts=(dataclasses.replace(expert, points=expert.points[:, 1:]),)
    )
    with pytest.raises(earsift.UsageError):
        dataclasses.replace(model, head=truncated_head).check()


@pytest.mark.parametrize("seed", range(5))
def test_expert_fits_examples_within_reach(seed):
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(8, 48))
    example_count = int(rng.integers(1, 40))
    reach = rng.uniform(0.01, 0.05)
    embeddings = (centers[rng.integers(8, size=600)] + rng.normal(size=(600, 48))).astype(np.float32)
    base_probabilities = rng.dirichlet([0.2] * 3, 500)
    y_true = rng.integers(4, size=example_count)
    whitener = EmbeddingWhitener.from_reference_sample(embeddings[:500])
    background = whitener.apply(embeddings[:500])
    examples = whitener.apply(embeddings[500 : 500 + example_count])
    negatives = whitener.apply(embeddings[550:])
    expert = KernelCorrection.fit(examples, np.eye(4)[y_true], negatives, whitener.kernel_baseline)
    expert = expert.fit_thresholds(background, base_probabilities, np.full(4, reach))

    probabilities = expert.update_probabilities(base_probabilities, background)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    predicted = probabilities.argmax(axis=1)
    changed_labels = predicted[predicted != base_probabilities.argmax(axis=1)]
    assert np.bincount(changed_labels, minlength=4).max() <= reach * 500 + 1
    assert (
        expert.update_probabilities(base_probabilities[:example_count], examples).argmax(axis=1) == y_true
    ).all()
    assert (
        expert.update_probabilities(base_probabilities[:50], negatives)[:, :3] == base_probabilities[:50]
    ).all()
    assert (probabilities[:, :3] == base_probabilities).all(axis=1).any()
    for row in range(20):  # the result does not depend on the batch
        assert (
            expert.update_probabilities(base_probabilities[[row]], background[[row]]) == probabilities[row]
        ).all()


def test_svm_on_fused_encoder_separates_voices(clips, tmp_path):
    voices = [(path, path.name.rpartition("-")[0]) for path in clips["speech"]]
    labels = tmp_path / "voice.csv"
    labels.write_text("path,label\n" + "".join(f"{path},{voice}\n" for path, voice in voices))
    earsift.train(labels, settings={"encoder": "content"}, out=tmp_path / "voice.model", workers=1)
    model = earsift.load_model(tmp_path / "voice.model")
    assert model.encoder_name == earsift.load_model("content").encoder_name
    assert model.card["scores"]["balanced_accuracy"] > 0.6  # of seven voices
    assert model.predict(voices[0][0]).label == voices[0][1]
