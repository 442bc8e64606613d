"""Reproductions of two papers: `fisher` (Moreno and Rifkin) and `experts` (Harb, Chen and Auloge).

A trial is a unit of an experiment whose result is checkpointed, so that an interrupted run can resume.
"""

import io
import json

import av
import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.svm import SVC

from earsift import run_paper, storage
from earsift.commands.dataset.examples import Examples
from earsift.commands.papers.experiment import ResultTable, format_mean_and_std
from earsift.commands.papers.harb_chen_auloge_trials import ProtocolDurations, compute_recalls, split_examples
from earsift.commands.papers.low_bit_rate import encode_mp3
from earsift.commands.papers.moreno_rifkin import is_duration_histogram, render_duration_histogram
from earsift.commands.papers.moreno_rifkin_trials import (
    FoldRole,
    MorenoSettings,
    SplitStatistics,
    assign_fold_roles,
    run_svm_trial,
)
from earsift.errors import UsageError
from earsift.models.experts.fitting import LabeledWindows
from earsift.models.fisher import gmm
from tests.synthetic_datasets import synthesize_signal, write_label_table, write_recordings

FISHER_SETTINGS = {
    "folds": 4,
    "components": [2],
    "fisher_components": 2,
    "passes": 2,
    "capacities": [10],
    "widths": [1],
    "scalings": ["normalised"],
}
EXPERTS_SETTINGS = {"repeats": 1, "units": 8, "epochs": 4}
# The first bytes of each file that release 0.3.0 writes for the Fisher paper.
RELEASE_OUTPUT_PREFIXES = {
    "results.json": b'{\n "paper": "fisher",\n "out": "/data/fisher",\n "trials": {\n',
    "tables.md": (
        b"# Using the Fisher kernel method for web audio classification (Moreno and Rifkin, 2000)\n\n"
        b"Columns marked *published* are the paper's figures, measured on other data. "
        b"Brackets hold standard deviations over folds or repeats.\n\n"
    ),
    "durations.png": bytes.fromhex(
        "89504e470d0a1a0a0000000d49484452000002c0000001600806000000b5dbcf9c"
        "0000000970485973000010eb000010eb015094e87c"
    ),
}


@pytest.fixture(scope="module")
def label_table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("papers")
    signal_kinds = {"speech": "beeps", "music": "hum", "other": "hiss"}
    return write_label_table(
        directory / "sounds.csv", write_recordings(directory, signal_kinds, group_count=4, duration_s=2.5)
    )


def run_fisher_paper(label_table, output_directory):
    return run_paper(
        "fisher", {"content": label_table}, out=output_directory, settings=FISHER_SETTINGS, workers=1
    )


@pytest.fixture(scope="module")
def fisher_summary(label_table):
    return run_fisher_paper(label_table, label_table.parent / "fisher")


def test_fisher_paper_writes_tables_and_figure(fisher_summary, label_table):
    dataset, bayes, scores, schemes, _ = fisher_summary["tables"]
    assert dataset["rows"][2] == ["speech", "8", "0:00:20", "7,121", "101:40:00"]
    assert bayes["rows"] == [["2", "1.000 (0.000)", ""]]
    [[_, prior_accuracy, mean_accuracy, *published]] = scores["rows"]
    assert prior_accuracy == "1.000 (0.000)"
    assert published == ["0.785 (0.014)", "0.799 (0.012)"]
    assert schemes["rows"][0][1] == mean_accuracy
    assert (label_table.parent / "fisher/durations.png").read_bytes().startswith(b"\x89PNG")
    assert "measured on other data" in (label_table.parent / "fisher/tables.md").read_text()


def test_interrupted_run_resumes(fisher_summary, label_table, tmp_path, monkeypatch):
    write_bytes = storage.write_bytes

    def interrupt_seventh_checkpoint(url, data):
        if "/trials/" in url and len(list(tmp_path.glob("trials/*.json"))) == 6:
            raise KeyboardInterrupt
        write_bytes(url, data)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_bytes", interrupt_seventh_checkpoint)
        with pytest.raises(KeyboardInterrupt):
            run_fisher_paper(label_table, tmp_path)
    summary = run_fisher_paper(label_table, tmp_path)
    assert summary["trials"] == {"computed": 4 + 4 * 5 - 6, "reused": 6}
    assert summary["tables"] == fisher_summary["tables"]


def render_other_figure():
    buffer = io.BytesIO()
    Figure(figsize=(6.4, 3.2)).savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("file_name", "create_content"),
    [
        ("results.json", lambda: json.dumps({"paper": "fisher", "accuracy": 0.8}, indent=1).encode()),
        ("tables.md", lambda: RELEASE_OUTPUT_PREFIXES["tables.md"].partition(b"\n")[0] + b"\n\nMy notes\n"),
        ("durations.png", render_other_figure),
    ],
)
def test_user_file_is_not_overwritten(label_table, tmp_path, file_name, create_content):
    content = create_content()
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(UsageError, match=file_name):
        run_fisher_paper(label_table, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {file_name: content}


def test_release_outputs_are_overwritten(fisher_summary, label_table):
    output_directory = label_table.parent / "fisher"
    for file_name, prefix in RELEASE_OUTPUT_PREFIXES.items():
        (output_directory / file_name).write_bytes(prefix)
    run_fisher_paper(label_table, output_directory)
    for file_name, prefix in RELEASE_OUTPUT_PREFIXES.items():
        assert (output_directory / file_name).stat().st_size > len(prefix)
    assert run_fisher_paper(label_table, output_directory)["tables"] == fisher_summary["tables"]


def test_histogram_is_recognized_with_custom_matplotlibrc(tmp_path):
    with mpl.rc_context({"savefig.bbox": "tight"}):
        (tmp_path / "durations.png").write_bytes(render_duration_histogram(np.array([1.0, 2.0])))
    assert is_duration_histogram(str(tmp_path / "durations.png"))


def test_experts_paper_runs_on_cluster(label_table, tmp_path, client):
    tables = {"gender": label_table, "genre": label_table}
    summary = run_paper(
        "experts", tables, out=tmp_path, settings=EXPERTS_SETTINGS, store=tmp_path / "store", client=client
    )
    rows_by_title = {table["title"].partition(":")[0]: table["rows"] for table in summary["tables"]}
    assert [row[0] for row in rows_by_title["Table 1"]] == ["equal", "novelty", "error", "gate"]
    expected_conditions = [["3", "1 s"], ["3", "5 s"], ["1", "1 s"], ["1", "5 s"]]
    assert [row[:2] for row in rows_by_title["Table 2"]] == expected_conditions
    assert rows_by_title["Table 3"][3] == ["average", "100.0", "100.0", "100.0"]
    trial = json.loads((tmp_path / "results.json").read_text())["measured"]["genre"]["experts"][0]
    assert trial["test_s"] == [4, 4, 4]  # one group of two recordings, each with two full windows


def test_changed_settings_or_audio_invalidate_checkpoints(tmp_path):
    table_path = tmp_path / "labels.csv"

    def write_dataset(duration_s):
        write_label_table(
            table_path,
            write_recordings(tmp_path, {"a": "hum", "b": "hiss"}, group_count=2, duration_s=duration_s),
        )

    def count_computed_trials(**overrides):
        settings = EXPERTS_SETTINGS | overrides
        summary = run_paper(
            "experts", {"genre": table_path}, out=tmp_path / "out", settings=settings, workers=1
        )
        return summary["trials"]["computed"]

    write_dataset(2.1)
    assert count_computed_trials() == 3
    assert count_computed_trials() == 0
    assert count_computed_trials(epochs=1) == 3
    write_dataset(3.1)
    assert count_computed_trials() == 3


@pytest.mark.parametrize(
    ("paper", "table_name", "settings", "expected_pattern"),
    [
        ("fischer", "content", {}, "'fischer'.*'fisher'"),
        ("experts", "gendre", {}, "'gendre'"),
        ("fisher", "content", {"fold": 4}, "'folds'"),
        ("fisher", "content", {"capacities": []}, "capacities"),
        ("fisher", "content", {}, "10 folds"),
        ("fisher", "content", FISHER_SETTINGS | {"components": [5000]}, "5000 components"),
    ],
)
def test_invalid_arguments(label_table, tmp_path, paper, table_name, settings, expected_pattern):
    with pytest.raises(UsageError, match=expected_pattern):
        run_paper(paper, {table_name: label_table}, out=tmp_path, settings=settings, workers=1)


def test_fold_role_proportions_and_rotation():
    roles = np.array([assign_fold_roles(np.arange(10), 10, split) for split in range(10)])
    assert all(np.bincount(split_roles).tolist() == [5, 3, 1, 1] for split_roles in roles)
    assert np.array_equal(roles == FoldRole.TEST, np.eye(10))


def test_svm_trial_matches_scikit_learn():
    rng = np.random.default_rng(0)
    mixture = gmm.GaussianMixture(np.ones(1), np.zeros((1, 3)), np.full((1, 3), 2.0))
    y_true = np.arange(200) % 2
    recording_frames = [rng.normal(0.3 * label, size=(5, 3)) for label in y_true]
    statistics = [gmm.compute_statistics(mixture, frames) for frames in recording_frames]
    data = SplitStatistics(mixture, statistics, y_true, validation_start=80, test_start=120)
    settings = MorenoSettings(capacities=(3,), widths=(0.01, 4))
    result = run_svm_trial(data, settings, split=0, scaling="raw", parameter="means", degree=0)

    scores = np.array(
        [frames.sum(axis=0) / 2 for frames in recording_frames]
    )  # Moreno and Rifkin, equation 4
    squared_distance = 2 * np.median(((scores[:80] - np.median(scores[:80], axis=0)) ** 2).sum(axis=1))
    classifiers = [
        SVC(C=3, gamma=1 / (width * squared_distance)).fit(scores[:80], y_true[:80])
        for width in settings.widths
    ]
    best_classifier = max(
        classifiers, key=lambda classifier: classifier.score(scores[80:120], y_true[80:120])
    )
    expected = best_classifier.fit(scores[:120], y_true[:120]).score(scores[120:], y_true[120:])
    assert result["capacities"][0]["one-vs-one"]["accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_split_groups_are_disjoint(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=300)
    groups = rng.integers(40, size=300)
    is_usable = rng.random(300) < 0.9
    zeros = np.zeros(300, int)
    durations_s = np.full(300, 10.5)
    examples = Examples(
        ("a", "b"), labels, groups, zeros, zeros, zeros, durations_s, zeros > 0, is_usable, ()
    )
    training, test = split_examples(examples, ProtocolDurations(200, 300, (1,)), seed=seed, repeat=1)
    assert set(groups[training]).isdisjoint(groups[test])
    # Each example has 10 full seconds, so 200 s and 300 s per class need 20 and 30 examples.
    assert np.bincount(labels[training]).tolist() == [20, 20]
    assert np.bincount(labels[test]).tolist() == [30, 30]
    assert is_usable[training].all()
    assert is_usable[test].all()


def test_decision_averages_consecutive_windows():
    probabilities = np.array([0.9, 0.4, 0.4, 0.4, 0.9, 0.2, 0.2])
    posteriors = np.c_[probabilities, 1 - probabilities]
    labels = np.array([0, 0, 0, 0, 0, 1, 1])
    windows = LabeledWindows(probabilities[:, None], labels, labels, 2)
    assert compute_recalls(posteriors, windows, decision_s=1) == [0.4, 1]
    assert compute_recalls(posteriors, windows, decision_s=2) == [0.5, 1]


def test_mp3_bit_rate():
    data = encode_mp3(np.array_split(synthesize_signal("hiss", 10, np.random.default_rng(0)), 7))
    with av.open(io.BytesIO(data)) as container:
        # 10 s at 8 kbit/s is 10,000 bytes.
        assert sum(packet.size for packet in container.demux()) == pytest.approx(10_000, rel=0.03)


def test_table_escapes_markup():
    assert "| \\<b\\> a\\|b |" in ResultTable("T", ["label"], [["<b>\na|b"]]).to_markdown()


def test_format_mean_and_std():
    assert format_mean_and_std([1, 2, 3], "+.1f") == "+2.0 (1.0)"
    assert format_mean_and_std([0.5]) == "0.500"
