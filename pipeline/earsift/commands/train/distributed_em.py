"""Distributed EM. One pass over the partitions updates every mixture; the client gets only statistics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from earsift.arrays import BoolArray, FloatArray
from earsift.audio.features.cepstra import CepstraSettings
from earsift.audio.features.frames import FRAMES_PER_SECOND
from earsift.cluster.runner import Future
from earsift.commands.dataset.context import TaskContext, read_checkpoint
from earsift.commands.dataset.examples import Examples
from earsift.commands.train.cepstra_cache import (
    CepstraPartition,
    CepstraReader,
    cache_partitions,
    read_chunks,
)
from earsift.errors import UsageError
from earsift.models.fisher import em
from earsift.models.fisher.em import EMSettings, EMState
from earsift.models.fisher.gmm import GaussianMixture, SufficientStatistics, compute_statistics
from earsift.models.schema import compute_hash
from earsift.progress import Progress
from earsift.settings import require_setting
from earsift.store.models import write_serialized

_ALGORITHM_VERSION = 3  # part of the cache key of a checkpoint
_MIN_FRAMES_PER_COMPONENT = 5
_MAX_PASSAGE_S = 600.0  # the maximum duration of a `FrameBlock`; no passage spans two blocks

type _InitialSamples = list[tuple[int, FloatArray]]  # a mixture's index, and frames to initialize it from

# The values of Moreno and Rifkin, for the `paper` presets.
PAPER_MIXTURE_SETTINGS: dict[str, Any] = {
    "components": 68,
    "passage_s": _MAX_PASSAGE_S,
    "cepstra": CepstraSettings(),
    "em": EMSettings(),
}


@dataclass(frozen=True)
class MixtureSettings:
    """The feature and mixture settings that the `gmm` and `fisher-svm` methods share."""

    components: int = 68  # per class
    passage_s: float = 10.0  # the maximum duration scored at once; a longer recording is split equally
    cepstra: CepstraSettings = field(default_factory=CepstraSettings)
    em: EMSettings = field(default_factory=lambda: EMSettings(frames=100_000))

    def __post_init__(self) -> None:
        min_frames = _MIN_FRAMES_PER_COMPONENT * self.components
        require_setting(1 <= self.components <= 2048, "components must be from 1 to 2048")
        require_setting(0.5 <= self.passage_s <= _MAX_PASSAGE_S, "passage_s must be from 0.5 to 600")
        require_setting(not 0 < self.em.frames < min_frames, f"em.frames must be 0, or at least {min_frames}")

    @property
    def passage_frames(self) -> int:
        """The maximum number of frames in a passage."""
        return round(self.passage_s * FRAMES_PER_SECOND)


@dataclass(frozen=True, eq=False)
class MixtureSpec:
    """The data and size of a mixture to fit."""

    description: str  # names the training data, for messages and the model card
    mask: BoolArray  # (n_examples,)
    n_components: int
    class_count: int = 1  # classes that share the mixture, each adding `MixtureSettings.components`


def create_class_specs(
    examples: Examples, mask: BoolArray, n_components: int, suffix: str = ""
) -> list[MixtureSpec]:
    """Return a specification for each class of the examples in `mask`. `suffix` ends each description."""
    return [
        MixtureSpec(f"the class {label!r}{suffix}", mask & (examples.label == index), n_components)
        for index, label in enumerate(examples.labels)
    ]


def fit_mixtures(
    examples: Examples, specs: Sequence[MixtureSpec], settings: MixtureSettings, context: TaskContext
) -> list[EMState]:
    """Fit the mixtures of `specs` together. A rerun resumes after the last completed iteration."""
    runner = context.runner
    reader = CepstraReader(examples, settings.cepstra, settings.passage_frames, context.seed)
    # (n_mixtures, n_examples): the fraction of each example's frames that each mixture is fitted to
    fractions = np.array([reader.compute_fractions(spec.mask, settings.em.frames) for spec in specs])
    data_key = (examples.partitions, settings.cepstra, settings.passage_frames, context.seed)
    component_counts = [spec.n_components for spec in specs]
    cache_key = compute_hash((_ALGORITHM_VERSION, data_key, fractions, component_counts, settings.em))
    checkpoint_url = context.get_cache_url("mixtures", f"{cache_key}.npz")
    states = list(read_checkpoint(checkpoint_url) or ())
    if states and not _get_unfinished_mixtures(states, settings.em):
        return states

    completed_iterations = max((len(state.log_likelihoods) for state in states), default=0)
    progress = Progress("fitting mixtures", settings.em.passes, completed=completed_iterations)
    shared_reader = runner.broadcast(reader)
    partitions = cache_partitions(runner, reader, shared_reader, fractions.max(axis=0))
    if not states:
        sample_fractions = [
            reader.compute_fractions(spec.mask, em.INIT_FRAMES_PER_COMPONENT * spec.n_components)
            for spec in specs
        ]
        shared_fractions = runner.broadcast(np.minimum(fractions, sample_fractions))
        futures = [
            runner.submit("sample", _sample_frames, partition, shared_reader, shared_fractions)
            for partition in partitions
        ]
        states = _initialize_mixtures(runner.reduce("join", futures), specs, settings.em, context)

    shared_fractions = runner.broadcast(fractions)
    while mixtures := _get_unfinished_mixtures(states, settings.em):
        shared_mixtures = runner.broadcast(mixtures)
        partial_sums = [
            runner.submit("e-step", _run_e_step, partition, shared_reader, shared_fractions, shared_mixtures)
            for partition in partitions
        ]
        for index, total in runner.reduce("sum", partial_sums, _sum_statistics).result().items():
            states[index] = em.update_state(states[index], total, settings.em)
        write_serialized(checkpoint_url, states)
        progress.advance(1)
    return states


def describe_mixtures(specs: Sequence[MixtureSpec], states: Sequence[EMState]) -> list[dict[str, Any]]:
    """Return the model card's entry for each of `specs`."""
    return [
        {
            "of": spec.description,  # the training data
            "components": spec.n_components,
            "frames": state.frame_count,
            "passes": len(state.log_likelihoods),  # EM iterations
            "converged": state.converged,
            "reseeded": state.reseeded_count,
            "log_likelihood": round(state.log_likelihoods[-1], 3),
        }
        for spec, state in zip(specs, states, strict=False)
    ]


def _get_unfinished_mixtures(states: Sequence[EMState], settings: EMSettings) -> dict[int, GaussianMixture]:
    return {index: state.mixture for index, state in enumerate(states) if not state.is_finished(settings)}


def _sample_frames(
    partition: CepstraPartition, reader: CepstraReader, fractions: FloatArray
) -> _InitialSamples:
    samples = []
    for chunk in read_chunks(partition, reader, fractions.max(axis=0)):
        for index, mixture_fractions in enumerate(fractions):
            frames = chunk.select_frames(mixture_fractions)
            if frames is not None:
                samples.append((index, frames))
    return samples


def _initialize_mixtures(
    samples: Future[_InitialSamples], specs: Sequence[MixtureSpec], settings: EMSettings, context: TaskContext
) -> list[EMState]:
    runner = context.runner
    _check_frame_counts(specs, runner.submit("count", _count_frames, samples, len(specs)).result())
    futures = [
        runner.submit(
            "k-means", _initialize_mixture, samples, index, spec.n_components, settings, context.seed
        )
        for index, spec in enumerate(specs)
    ]
    return [future.result() for future in futures]


def _count_frames(samples: _InitialSamples, mixture_count: int) -> list[int]:
    frame_counts = [0] * mixture_count
    for index, frames in samples:
        frame_counts[index] += len(frames)
    return frame_counts


def _check_frame_counts(specs: Sequence[MixtureSpec], frame_counts: Sequence[int]) -> None:
    """Raise UsageError if the mixture with the fewest frames per component has too few."""
    spec, frame_count = min(
        zip(specs, frame_counts, strict=True), key=lambda pair: pair[1] / pair[0].n_components
    )
    if frame_count < _MIN_FRAMES_PER_COMPONENT * spec.n_components:
        max_components = frame_count // (_MIN_FRAMES_PER_COMPONENT * spec.class_count)
        advice = f", or set components to {max_components} or fewer" if max_components else ""
        raise UsageError(
            f"{spec.description} has {frame_count:,} frames, too few for a mixture of {spec.n_components} "
            f"components; add audio{advice}"
        )


def _initialize_mixture(
    samples: _InitialSamples, mixture_index: int, n_components: int, settings: EMSettings, seed: int
) -> EMState:
    frames = np.concatenate([frames for index, frames in samples if index == mixture_index])
    # Every passage contributes at least one frame, so a large table can exceed the sample size.
    step = max(1, len(frames) // (em.INIT_FRAMES_PER_COMPONENT * n_components))
    return em.initialize_state(frames[::step], n_components, settings, seed)


def _run_e_step(
    partition: CepstraPartition,
    reader: CepstraReader,
    fractions: FloatArray,
    mixtures: dict[int, GaussianMixture],
) -> dict[int, SufficientStatistics]:
    totals: dict[int, SufficientStatistics] = {}
    for chunk in read_chunks(partition, reader, fractions.max(axis=0)):
        for index, mixture in mixtures.items():
            frames = chunk.select_frames(fractions[index])
            if frames is not None:
                totals = _sum_statistics([totals, {index: compute_statistics(mixture, frames)}])
    return totals


def _sum_statistics(
    partial_sums: Iterable[dict[int, SufficientStatistics]],
) -> dict[int, SufficientStatistics]:
    totals: dict[int, SufficientStatistics] = {}
    for partial_sum in partial_sums:
        for index, addend in partial_sum.items():
            totals[index] = totals[index] + addend if index in totals else addend
    return totals
