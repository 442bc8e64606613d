"""Training and extending a mixture of experts, on synthetic signals."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.extract import extract_examples
from earsift.commands.evaluate import evaluate
from earsift.commands.session import open_session
from earsift.commands.train.methods.experts import ExpertsMethod, ExpertsSettings, sample_windows
from earsift.commands.train.train import train
from earsift.errors import UsageError
from earsift.models.experts.mixture import WindowEncoder
from earsift.models.schema import compute_hash
from earsift.sources.labels import read_labels
from earsift.store.models import load_model
from tests.synthetic_datasets import write_label_table, write_recordings

SMALL_SETTINGS = {"units": 8, "epochs": 3}
SIGNAL_BY_LABEL = {"a": "hiss", "b": "hum"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("experts")


@pytest.fixture(scope="module")
def table(directory):
    return write_label_table(directory / "sounds.csv", write_recordings(directory, SIGNAL_BY_LABEL))


@pytest.fixture(scope="module")
def model(table, directory):
    return train(
        table,
        out=directory / "experts.model",
        method="experts",
        settings=SMALL_SETTINGS,
        store=directory / "store",
        workers=1,
    )


@pytest.fixture
def dataset(table, directory):
    with open_session(directory / "store", 1) as (runner, store_url):
        context = TaskContext(runner, store_url)
        yield extract_examples(read_labels(table), context, relative_cost=0)[0].assign_folds(0), context


@pytest.mark.parametrize("duration_s", [0.9, 12])
def test_saved_model_predicts_any_duration(model, directory, tmp_path, duration_s):
    new_table = write_label_table(
        tmp_path / "new.csv",
        write_recordings(tmp_path, SIGNAL_BY_LABEL, group_count=1, duration_s=duration_s, seed=1),
    )
    assert evaluate(new_table, model=directory / "experts.model", workers=1)["accuracy"] == 1
    assert model.card["scores"]["items"] == 24


def test_parallel_matches_serial(table, directory, client):
    settings = SMALL_SETTINGS | {
        "epochs": 1,
        "weighting": "novelty",
        "novelty_epochs": 2,
        "partition": "kmeans",
    }
    options = {"method": "experts", "settings": settings, "store": directory / "store"}
    assert train(table, client=client, **options).name == train(table, workers=1, **options).name


def test_automatic_expert_count_in_card(table, directory):
    settings = {"units": 8, "epochs": 1, "experts": "auto", "tolerance": 1}
    options = {"method": "experts", "preset": "paper", "store": directory / "store", "workers": 1}
    card = train(table, settings=settings, **options).card["experts"]
    assert card["count"] == len(card["accuracy_by_share"]) == 8


def test_prediction_does_not_import_scikit_learn(model, directory):
    code = (
        "import sys, numpy; from earsift import load_model;"
        "load_model(sys.argv[1]).predict_frames(numpy.ones((9, 40), 'u1'));"
        "sys.exit('sklearn' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code, directory / "experts.model"], check=False).returncode == 0
    )


def test_window_sample_is_capped_and_balanced(dataset):
    examples, context = dataset
    examples = examples.select((examples.label == 0) | (np.arange(24) % 2 == 0))
    sample = sample_windows(examples, WindowEncoder(20, 10, 100), 120, context).result()
    assert np.bincount(examples.label[sample.example_indices]).tolist() == [60, 60]
    assert examples.is_usable[sample.example_indices].all()


def test_only_usable_originals_are_validated(dataset):
    examples, context = dataset
    examples = replace(examples, is_augmented=np.arange(24) % 4 == 1).select(np.arange(24) != 0)
    result = ExpertsMethod().fit(examples, ExpertsSettings(**SMALL_SETTINGS), context)
    is_validated = np.isfinite(result.held_out_probabilities).all(axis=1)
    assert np.array_equal(is_validated, examples.is_usable & ~examples.is_augmented)


def test_no_leakage_between_folds(dataset):
    examples, context = dataset
    # The two folds have opposite labels, so only leakage could give a correct held-out prediction.
    folds = np.arange(24) // 2 % 2
    swapped = replace(examples, fold=folds, label=examples.label ^ folds)
    result = ExpertsMethod().fit(swapped, ExpertsSettings(balance=False, **SMALL_SETTINGS), context)
    assert not np.any(result.held_out_probabilities.argmax(axis=1) == swapped.label)


def test_single_fold_has_no_scores(dataset):
    examples, context = dataset
    result = ExpertsMethod().fit(
        examples.select(examples.fold == 0), ExpertsSettings(**SMALL_SETTINGS), context
    )
    assert np.isnan(result.held_out_probabilities).all()


@pytest.mark.parametrize("with_other_label", [True, False])
def test_extension_keeps_experts_and_learns_source(table, directory, tmp_path, with_other_label):
    settings = {"units": 16, "epochs": 8, "experts": 1}
    options = {"method": "experts", "settings": settings, "store": directory / "store", "workers": 1}
    base = train(table, out=tmp_path / "base", **options)
    probe_table = write_label_table(
        tmp_path / "probe.csv", write_recordings(tmp_path, {"a": "beeps"}, group_count=2, seed=3)
    )
    # The new source gets the label that the base model does not predict for it.
    base_predicts_a = evaluate(probe_table, model=base, workers=1)["accuracy"] > 0.5
    label, other_label = ("b", "a") if base_predicts_a else ("a", "b")
    signal_by_label = {label: "beeps"}
    if with_other_label:
        signal_by_label[other_label] = SIGNAL_BY_LABEL[other_label]
    new_table = write_label_table(tmp_path / "new.csv", write_recordings(tmp_path, signal_by_label, seed=1))
    test_table = write_label_table(
        tmp_path / "test.csv", write_recordings(tmp_path, {label: "beeps"}, group_count=2, seed=2)
    )
    train(new_table, extend=tmp_path / "base", out=tmp_path / "extended", **options)

    extended = load_model(str(tmp_path / "extended"))
    assert len(extended.head.experts.members) == 2
    assert compute_hash(extended.head.experts.members[:1]) == compute_hash(base.head.experts.members)
    base_accuracy = evaluate(test_table, model=base, workers=1)["accuracy"]
    assert evaluate(test_table, model=extended, workers=1)["accuracy"] > base_accuracy
    if not with_other_label:
        assert evaluate(table, model=extended, store=directory / "store", workers=1)["accuracy"] == 1


def test_extending_other_method_raises(model, dataset):
    examples, context = dataset
    with pytest.raises(UsageError, match="gmm"):
        ExpertsMethod().extend(replace(model, method="gmm", head=None), examples, ExpertsSettings(), context)


def test_extending_with_new_label_raises(model, directory, tmp_path):
    new_table = write_label_table(
        tmp_path / "new.csv", write_recordings(tmp_path, {"c": "beeps"}, group_count=1)
    )
    with pytest.raises(UsageError, match="'c'"):
        train(new_table, extend=directory / "experts.model", method="experts", workers=1)


@pytest.mark.parametrize(
    "settings", [{"overlap": 1}, {"window_s": 20}, {"experts": 0}, {"weighting": "best"}]
)
def test_invalid_setting_raises(table, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        train(table, method="experts", settings=settings, workers=1)
