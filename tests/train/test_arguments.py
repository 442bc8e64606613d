"""The labels and settings that `train` uses, and the files that it may overwrite."""

import pytest

import earsift
from earsift.cluster.runner import Runner
from earsift.commands.train import svm_search
from earsift.models.fisher.svm_fitting import CONVERGENCE_WARNING
from earsift.sources.labels import read_labels

TRAIN_OPTIONS = {"method": "gmm", "settings": {"components": 2}, "workers": 1}


@pytest.fixture(scope="module")
def label_table(data_directory):
    return data_directory / "clips" / "labels.csv"


@pytest.fixture(scope="module")
def experts_model(label_table):
    settings = {"units": 4, "epochs": 1}
    return earsift.train(
        label_table, where="split=train", method="experts", settings=settings, notes="Credit: A", workers=1
    )


def test_results_table_supplies_task_labels(data_directory, tmp_path):
    table = tmp_path / "results.csv"
    earsift.classify(data_directory / "clips", models="gender", out=table, workers=1)
    assert earsift.train(table, task="gender", **TRAIN_OPTIONS).labels == ("female", "male")
    assert earsift.evaluate(table, model="gender", workers=1)["accuracy"] == 1


def test_out_does_not_overwrite_other_files(label_table, clips, tmp_path):
    out = tmp_path / "a.mp3"
    content = clips["speech"][0].read_bytes()
    out.write_bytes(content)
    with pytest.raises(earsift.UsageError, match=r"a\.mp3"):
        earsift.train(label_table, out=out, **TRAIN_OPTIONS)
    assert out.read_bytes() == content


def test_extension_keeps_notes_and_base_data(label_table, experts_model):
    card = earsift.train(
        label_table, where="split=test", extend=experts_model, notes="Credit: B", workers=1
    ).card
    assert card["notes"] == "Credit: A\n\nCredit: B"
    assert card["extends"]["data"] == experts_model.card["data"]


def test_ineffective_setting_raises(label_table, experts_model):
    with pytest.raises(earsift.UsageError, match="combination"):
        earsift.train(label_table, extend=experts_model, settings={"combination": "vote"})
    with pytest.raises(earsift.UsageError, match="encoder"):
        earsift.train(label_table, settings={"encoder": "content", "components": 3})


def test_unmatched_condition_note(label_table):
    (note,) = read_labels(label_table, ["split!=tset"]).notes
    assert "tset" in note


def test_large_table_uses_fewer_folds(label_table, monkeypatch):
    monkeypatch.setattr(svm_search, "MIN_HELD_OUT_RECORDINGS", 30)
    scores = earsift.train(label_table, workers=1).card["scores"]
    assert 30 <= scores["items"] < 60
    assert scores["balanced_accuracy"] > 0.8


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
def test_svm_convergence_warning_is_logged_once(label_table, caplog):
    svm_settings = {"kernel": "polynomial", "degree": 1, "widths": [1], "capacities": [1e9]}
    earsift.train(label_table, settings={"components": 2, "dimensions": 2, "svm": svm_settings}, workers=1)
    assert sum(CONVERGENCE_WARNING in message for message in caplog.messages) == 1


def test_estimated_cost_grows_with_method_and_copies(label_table, monkeypatch):
    def raise_with_cost(runner, cost_s):
        raise InterruptedError(cost_s)

    monkeypatch.setattr(Runner, Runner.expect_work.__name__, raise_with_cost)

    def estimate_cost(**options):
        with pytest.raises(InterruptedError) as error_info:
            earsift.train(label_table, workers=1, **options)
        return error_info.value.args[0]

    default_cost_s = estimate_cost()
    augmented_cost_s = estimate_cost(augment=1)
    fused_cost_s = estimate_cost(method="fused", settings={"kinds": ["texture"]})
    assert 0 < default_cost_s < augmented_cost_s < fused_cost_s
