"""Sampling passages for augmentation, and adding augmented copies to a data set.

A passage is an interval of a recording, of bounded length, that a model scores as one input.
A background is another passage that is mixed into a copy at a lower or similar level.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from earsift.arrays import BoolArray, FloatArray
from earsift.cluster.runner import Future
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import ExampleRows, Examples
from earsift.commands.train.augmentations import AugmentationSettings, stretch_time
from earsift.commands.train.cross_validation import compute_sample_weights
from earsift.commands.train.sampling import SystematicSampler, compute_sampling_fractions
from earsift.commands.train.scenes import AugmentationSampler
from earsift.models import passages
from earsift.models.neural.convnet import STEP_FRAMES
from earsift.models.schema import compute_hash
from earsift.sources.decode_member import FrameBlock
from earsift.store.blobs import write_frames
from earsift.store.frame_cache import count_frame_blocks

_ALGORITHM_VERSION = 3  # part of the cache key of an augmented partition
_MAX_BACKGROUND_S = 2 * 3600  # audio held in memory to mix into the copies
_BACKGROUND_PASSAGE_FRAMES = 1000
_MAX_SCENE_FRAMES = 3000  # a longer recording gets a new simulated room and background this often


def sample_passages(
    examples: Examples, max_duration_s: float, passage_frames: int, context: TaskContext
) -> Future[ExampleRows]:
    """Sample at most about `max_duration_s` of the original recordings. The passages stay on a worker."""
    durations_s = examples.duration_s * examples.is_original
    fractions = compute_sampling_fractions(durations_s, max_duration_s, examples.label)
    sampler = SystematicSampler.from_fractions(
        fractions, examples.count_passages(passage_frames), examples.label, context.seed
    )
    return context.gather_rows(
        "sample", _sample_partition, examples.partitions, examples, sampler, passage_frames
    )


def _sample_partition(
    partition: str, examples: Examples, sampler: SystematicSampler, passage_frames: int
) -> ExampleRows:
    rows = sampler.sample_rows(examples.read_passages(partition, passage_frames))
    # A view would keep its whole frame block in memory.
    return replace(rows, values=np.fromiter(map(np.copy, rows.values), object))


def create_augmentation_sampler(
    sample: ExampleRows, examples: Examples, mask: BoolArray, settings: AugmentationSettings
) -> AugmentationSampler:
    """Return a sampler that uses only those passages of `sample` whose example is in `mask`."""
    passage_indices = np.flatnonzero(mask[sample.example_indices])
    step_counts = np.array([-(-len(frames) // STEP_FRAMES) for frames in sample.values], np.int64)
    frame_offsets = STEP_FRAMES * (step_counts.cumsum() - step_counts)[passage_indices]
    rows = sample[passage_indices]
    weights = compute_sample_weights(examples, rows, balance=True) if len(rows) else rows.weight
    clip_labels = examples.label[rows.example_indices]
    return AugmentationSampler(
        list(rows.values), clip_labels, weights, examples.labels, settings, passage_indices, frame_offsets
    )


@dataclass(frozen=True, eq=False)
class _AugmentationPlan:
    examples: Examples
    speeds: FloatArray  # (n_copies, n_examples)
    seed: int


class _AugmentationTask(NamedTuple):
    output_url: str
    copy_index: int
    partition: str


def add_augmented_copies(examples: Examples, copy_count: int, context: TaskContext) -> Examples:
    """Return `examples` followed by `copy_count` augmented copies of each.

    A copy stays in the fold of its original, and its backgrounds come from that fold too. No audio of a
    held-out recording therefore reaches the training folds.
    """
    example_count = len(examples.label)
    settings = AugmentationSettings()
    rng = np.random.default_rng(context.seed)
    speeds = np.exp(rng.uniform(-1, 1, (copy_count, example_count)) * settings.stretch)
    cache_key = compute_hash((_ALGORITHM_VERSION, examples, settings, context.seed))
    tasks = [
        _AugmentationTask(
            context.get_cache_url("augmented", f"{cache_key}-{copy_index}-{index}.parquet"),
            copy_index,
            partition,
        )
        for copy_index in range(copy_count)
        for index, partition in enumerate(examples.partitions)
    ]
    output_urls = [task.output_url for task in tasks]
    cached_urls = context.read_cached_files(output_urls, count_frame_blocks)
    pending_tasks = [task for task in tasks if task.output_url not in cached_urls]
    if pending_tasks:
        backgrounds = sample_passages(examples, _MAX_BACKGROUND_S, _BACKGROUND_PASSAGE_FRAMES, context)
        plan = _AugmentationPlan(examples, speeds, context.seed)
        context.map_tasks("augmenting", _write_augmented_partition, pending_tasks, plan, backgrounds)

    repeat_count = copy_count + 1
    return Examples(
        labels=examples.labels,
        label=np.tile(examples.label, repeat_count),
        group=np.tile(examples.group, repeat_count),
        source=np.tile(examples.source, repeat_count),
        fold=np.tile(examples.fold, repeat_count),
        row=np.tile(examples.row, repeat_count),
        duration_s=np.r_[examples.duration_s, (examples.duration_s / speeds).ravel()],
        is_augmented=np.r_[examples.is_augmented, np.ones(copy_count * example_count, bool)],
        is_usable=np.tile(examples.is_usable, repeat_count),
        partitions=(*examples.partitions, *output_urls),
        frame_hash=examples.frame_hash,
    )


def _write_augmented_partition(
    task: _AugmentationTask, plan: _AugmentationPlan, backgrounds: ExampleRows
) -> None:
    write_frames(task.output_url, _augment_blocks(task, plan, backgrounds))


def _augment_blocks(
    task: _AugmentationTask, plan: _AugmentationPlan, backgrounds: ExampleRows
) -> Iterator[FrameBlock]:
    examples = plan.examples
    samplers = {
        fold: create_augmentation_sampler(
            backgrounds, examples, examples.fold == fold, AugmentationSettings()
        )
        for fold in np.unique(examples.fold)
    }
    for example, blocks in groupby(examples.read_blocks(task.partition), itemgetter(0)):
        sampler = samplers[examples.fold[example]]
        label = examples.labels[examples.label[example]]
        speed = plan.speeds[task.copy_index, example]
        copy_example_index = (task.copy_index + 1) * len(examples.label) + example
        for block_index, (_, frames) in enumerate(blocks):
            rng = np.random.default_rng([plan.seed, task.copy_index, example, block_index])
            stretched = stretch_time(frames, max(1, round(len(frames) / speed)))
            chunks = passages.split_frames(stretched, _MAX_SCENE_FRAMES)
            augmented = [sampler.augment_frames(chunk, label, rng)[0] for chunk in chunks]
            yield FrameBlock(str(copy_example_index), "", block_index, np.concatenate(augmented))
