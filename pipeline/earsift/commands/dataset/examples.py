"""Labeled recordings whose frames are in Parquet partitions, and rows of values computed from them.

An example is one row of the label table, or an augmented copy of one. Frames are quantized log-mel
spectra. A passage is an interval of a recording, of bounded length, that a model scores as one input.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from earsift.arrays import BoolArray, FloatArray, Frames, IntArray
from earsift.audio.features.frames import FRAMES_PER_SECOND
from earsift.models import passages
from earsift.models.validation import FOLD_COUNT, assign_grouped_folds
from earsift.store.blobs import read_frames


@dataclass(frozen=True, eq=False)
class ExampleRows:
    """Passages, windows or frames of examples. The rows of one example are contiguous and in time order."""

    example_indices: IntArray  # (n_rows,): index of the example
    weight: FloatArray  # (n_rows,): amount of non-silent audio; see `models.passages`
    values: np.ndarray  # (n_rows, n_features) numbers, or (n_rows,) objects that each hold a passage's frames

    def __len__(self) -> int:
        return len(self.example_indices)

    def __getitem__(self, index: BoolArray | IntArray) -> ExampleRows:
        return ExampleRows(self.example_indices[index], self.weight[index], self.values[index])

    @staticmethod
    def from_values(example: int, values: FloatArray) -> ExampleRows:
        """Return `values` as equally weighted rows of one `example`."""
        return ExampleRows(np.full(len(values), example), np.ones(len(values), np.float32), values)

    @staticmethod
    def concatenate(chunks: Sequence[ExampleRows]) -> ExampleRows:
        """Concatenate `chunks`, which may be empty."""
        columns = [(chunk.example_indices, chunk.weight, chunk.values) for chunk in chunks if len(chunk)]
        if not columns:
            return ExampleRows(np.empty(0, np.int64), np.empty(0, np.float32), np.empty((0, 1), np.float32))
        return ExampleRows(*map(np.concatenate, zip(*columns, strict=True)))

    def encode_passages(self, encode: Callable[[list[Frames]], FloatArray]) -> ExampleRows:
        """Replace the frames of each passage by its vector from `encode`."""
        if not len(self):
            return ExampleRows.concatenate([])
        return replace(self, values=encode(list(self.values)))


@dataclass(frozen=True, eq=False)
class Examples:
    """A data set. Each array has one entry per example, and a partition's `id` column indexes them.

    The field names are hashed into cache keys.
    """

    labels: tuple[str, ...]
    label: IntArray  # index into `labels`
    group: IntArray  # code of a set of related recordings, such as one speaker's, that share a fold
    source: IntArray  # code of the table's `source` column; all zero without that column
    fold: IntArray  # see `assign_folds`
    row: IntArray  # index into the label table's rows
    duration_s: FloatArray
    is_augmented: BoolArray  # augmented copies are used for fitting, never for validation
    is_usable: BoolArray  # False if the example could not be decoded or was excluded by `select`
    partitions: tuple[str, ...]  # URLs of Parquet files; a URL changes whenever its audio changes
    frame_hash: IntArray = field(default_factory=lambda: np.empty(0, np.int64))  # of the originals only

    @property
    def is_original(self) -> BoolArray:
        """Mask of the usable examples that are not augmented copies."""
        return self.is_usable & ~self.is_augmented

    def select(self, mask: BoolArray) -> Examples:
        """Return a data set in which only the examples in `mask` remain usable."""
        return replace(self, is_usable=self.is_usable & mask)

    def assign_folds(
        self, seed: int, fold_count: int = FOLD_COUNT, held_out: BoolArray | None = None
    ) -> Examples:
        """Assign each group to a fold. Fold 0 consists of exactly the groups in the mask `held_out`."""
        unassigned = self.is_usable
        first_fold = 0
        if held_out is not None and (held_out & self.is_usable).any():
            unassigned = unassigned & ~np.isin(self.group, self.group[held_out])
            first_fold = 1
        fold = np.zeros(len(self.is_usable), np.int64)
        fold[unassigned] = first_fold + assign_grouped_folds(
            self.label[unassigned], self.group[unassigned], seed, fold_count - first_fold
        )
        return replace(self, fold=fold)

    def count_passages(self, passage_frames: int) -> FloatArray:
        """Estimate the number of passages of at most `passage_frames` frames in each example."""
        return np.ceil(self.duration_s * FRAMES_PER_SECOND / passage_frames) * self.is_usable

    def read_blocks(self, partition: str) -> Iterator[tuple[int, Frames]]:
        """Yield (example, frames) for each frame block of the usable examples in `partition`."""
        for block in read_frames(partition):
            example = int(block.id)
            if self.is_usable[example]:
                yield example, block.frames

    def read_passages(self, partition: str, passage_frames: int) -> ExampleRows:
        """Return the usable examples of `partition` as passages of at most `passage_frames` frames."""
        example_indices: list[int] = []
        weights: list[float] = []
        all_passages: list[Frames] = []
        for example, frames in self.read_blocks(partition):
            block_passages = passages.split_frames(frames, passage_frames)
            example_indices += [example] * len(block_passages)
            weights += passages.compute_weights(block_passages).tolist()
            all_passages += block_passages
        return ExampleRows(
            np.array(example_indices, np.int64),
            np.array(weights, np.float32),
            np.fromiter(all_passages, object),
        )

    def average_by_example(self, rows: ExampleRows, values: FloatArray) -> FloatArray:
        """Return the weighted mean of `values` over each example's `rows`, or NaN if it has none."""
        return passages.average_by_recording(values, rows.weight, rows.example_indices, len(self.label))
