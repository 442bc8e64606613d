"""Augmented copies of training examples, and sampling of passages under a size limit.

A passage is a window of frames that a model scores independently.
"""

import numpy as np
import pytest

from earsift.cluster.runner import Runner
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.commands.train.augmented_examples import add_augmented_copies, sample_passages
from earsift.sources.decode_member import FrameBlock
from earsift.store.blobs import write_frames

LABEL_INDICES = np.arange(24) % 2
FOLDS = np.arange(24) // 12
DURATIONS_S = np.full(24, 3.0)


def write_examples(directory, label_indices, folds, durations_s, generate_frames):
    url = str(directory / "frames.parquet")
    indices = np.arange(len(label_indices))
    write_frames(url, (FrameBlock(str(index), "", 0, generate_frames(index)) for index in indices))
    labels = ("music", "speech")
    sources = np.zeros_like(indices)
    is_augmented = np.full(len(indices), False)
    is_usable = np.full(len(indices), True)
    return Examples(
        labels, label_indices, indices, sources, folds, indices, durations_s, is_augmented, is_usable, (url,)
    )


@pytest.fixture
def examples(tmp_path):
    def generate_frames(index):
        return np.random.default_rng(index).integers(150, 170, (300, 40), dtype=np.uint8)

    return write_examples(tmp_path, LABEL_INDICES, FOLDS, DURATIONS_S, generate_frames)


def read_copies(examples):
    return dict(pair for partition in examples.partitions[1:] for pair in examples.read_blocks(partition))


def test_copies_inherit_metadata(examples, tmp_path):
    augmented_examples = add_augmented_copies(examples, 2, TaskContext(Runner(), str(tmp_path)))
    assert augmented_examples.is_augmented.tolist() == [False] * 24 + [True] * 48
    np.testing.assert_array_equal(augmented_examples.label, np.tile(examples.label, 3))
    np.testing.assert_array_equal(augmented_examples.group, np.tile(examples.group, 3))
    np.testing.assert_array_equal(augmented_examples.fold, np.tile(examples.fold, 3))
    np.testing.assert_array_equal(augmented_examples.row, np.tile(examples.row, 3))
    copies = read_copies(augmented_examples)
    assert sorted(copies) == list(range(24, 72))
    assert len({frames.tobytes() for frames in copies.values()}) == 48
    durations_s = [len(frames) / 100 for frames in copies.values()]
    assert durations_s == pytest.approx(augmented_examples.duration_s[24:], abs=0.01)


def test_copies_depend_only_on_seed(examples, tmp_path, client):
    def create_copies(store_name, runner, seed):
        context = TaskContext(runner, str(tmp_path / store_name), seed)
        return read_copies(add_augmented_copies(examples, 1, context))

    serial = create_copies("serial", Runner(), seed=0)
    parallel = create_copies("parallel", Runner(client=client), seed=0)
    reseeded = create_copies("reseeded", Runner(), seed=1)
    assert all(np.array_equal(serial[index], parallel[index]) for index in serial)
    assert not any(np.array_equal(serial[index], reseeded[index]) for index in serial)


def test_no_leakage_between_folds(tmp_path):
    def augment_with_seed(name, second_fold_seed):
        def generate_frames(index):
            fold_seed = second_fold_seed if FOLDS[index] == 1 else 0
            return np.random.default_rng([index, fold_seed]).integers(99, 199, (300, 40), np.uint8)

        examples = write_examples(tmp_path / name, LABEL_INDICES, FOLDS, DURATIONS_S, generate_frames)
        return read_copies(add_augmented_copies(examples, 1, TaskContext(Runner(), str(tmp_path / name))))

    first = augment_with_seed("a", 1)
    second = augment_with_seed("b", 2)
    is_unchanged = [np.array_equal(first[index], second[index]) for index in range(24, 48)]
    assert is_unchanged == (FOLDS == 0).tolist()


def test_sample_cap_trims_longest_recording(tmp_path):
    durations_s = np.array([600.0, 10, 10, 10, 10])
    label_indices = np.array([0, 0, 0, 1, 1])

    def generate_frames(index):
        return np.full((int(durations_s[index]) * 100, 40), 99, np.uint8)

    examples = write_examples(tmp_path, label_indices, label_indices, durations_s, generate_frames)
    sample = sample_passages(examples, 100, 1000, TaskContext(Runner(), str(tmp_path))).result()
    # The limit of 100 s allows 10 passages of 1000 frames (10 s).
    assert np.bincount(sample.example_indices).tolist() == [6, 1, 1, 1, 1]
