"""The `experts` method: a mixture of MLPs on piecewise Gaussian windows (Harb, Chen and Auloge)."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, override

import numpy as np

from earsift.arrays import BoolArray, FloatArray, Frames
from earsift.audio.features.frames import FRAME_SETTINGS, FRAMES_PER_SECOND
from earsift.audio.features.windows import compute_window_starts
from earsift.cluster.runner import Future
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import ExampleRows, Examples
from earsift.commands.train.cross_validation import calibrate_rows, score_folds
from earsift.commands.train.methods.method import FitResult, Method
from earsift.commands.train.sampling import SystematicSampler, compute_sampling_fractions
from earsift.errors import UsageError
from earsift.models.experts.fitting import (
    MAX_AUTO_EXPERTS,
    ExpertsHyperparameters,
    ExpertsTrainer,
    LabeledWindows,
    fit_single_expert,
    score_data_fraction,
    select_expert_count,
)
from earsift.models.experts.mixture import (
    ExpertMixture,
    ExpertsHead,
    WindowEncoder,
    count_nonsilent_frames,
    score_passages,
)
from earsift.models.model import Model
from earsift.settings import require_setting

_MAX_REPLAY_WINDOWS_PER_LABEL = 300  # training windows that a model stores for `extend` to train on again


@dataclass(frozen=True)
class ExpertsSettings(ExpertsHyperparameters):
    """The hyperparameters of the experts, and how recordings are split into windows and passages."""

    window_s: float = 1.0
    overlap: float = 0.5  # the fraction of a window that the next one repeats
    decision_s: float = 10.0  # the maximum duration over which windows are averaged
    log_variance: bool = True  # variances span orders of magnitude

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting(
            0.1 <= self.window_s <= self.decision_s <= 60, "0.1 <= window_s <= decision_s <= 60 must hold"
        )
        require_setting(0 <= self.overlap <= 0.9, "overlap must be from 0 to 0.9")
        require_setting(self.experts == "auto" or self.experts <= 256, "experts must be at most 256")


class ExpertsMethod(Method[ExpertsSettings]):
    """A mixture of MLP experts."""

    defaults = ExpertsSettings()
    presets: ClassVar = {
        "paper": ExpertsSettings(overlap=0.0, decision_s=1.0, balance=False, log_variance=False)
    }
    relative_cost = 3
    extension_setting_names = ("units", "epochs", "penalty", "balance", "windows_per_expert")

    @override
    def fit(self, examples: Examples, settings: ExpertsSettings, context: TaskContext) -> FitResult:
        """Fit one mixture to all `examples`, and one without each fold to calibrate it."""
        runner = context.runner
        encoder = _create_encoder(settings)
        expert_count = MAX_AUTO_EXPERTS if settings.experts == "auto" else settings.experts
        max_windows = expert_count * settings.windows_per_expert
        folds, training_sets = _create_training_sets(examples, encoder, max_windows, context)
        all_windows = training_sets[0]
        accuracies = None
        if settings.experts == "auto":
            candidate_counts = range(1, expert_count + 1)
            accuracies = context.map_tasks(
                "choosing", score_data_fraction, candidate_counts, all_windows, settings, context.seed
            )
            expert_count = select_expert_count(accuracies, settings.tolerance)
        hyperparameters = replace(settings, experts=expert_count)

        def submit_mixture(windows: Future[LabeledWindows]) -> Future[ExpertMixture]:
            trainer = runner.submit("divide", ExpertsTrainer, windows, hyperparameters, context.seed)
            expert_futures = [
                runner.submit("expert", ExpertsTrainer.fit_expert, trainer, index)
                for index in range(expert_count)
            ]
            return runner.submit("mixture", ExpertsTrainer.assemble, trainer, expert_futures)

        experts, held_out = _cross_validate(
            examples, encoder, folds, map(submit_mixture, training_sets), context
        )
        calibration = calibrate_rows(examples, held_out, held_out.values, balance=settings.balance)
        replay_windows = runner.submit("keep", _select_replay_windows, all_windows).result()
        head = ExpertsHead(experts, calibration, replay_windows.features, replay_windows.labels)
        probabilities = examples.average_by_example(held_out, calibration.apply(held_out.values))
        # accuracy_by_share[n - 1] is the validation accuracy of an expert trained on 1 / n of the windows.
        card = {"experts": _describe_experts(experts) | {"accuracy_by_share": accuracies}}
        return FitResult(encoder, head, probabilities, card)

    @override
    def extend(
        self, model: Model, examples: Examples, settings: ExpertsSettings, context: TaskContext
    ) -> FitResult:
        """Train one more expert on `examples` alone. The encoder, experts and calibration are unchanged."""
        runner = context.runner
        encoder = model.encoder
        head = model.head
        if not (isinstance(encoder, WindowEncoder) and isinstance(head, ExpertsHead)):
            raise UsageError(f"the experts method cannot extend a model of the {model.method} method")
        folds, training_sets = _create_training_sets(examples, encoder, settings.windows_per_expert, context)
        shared_head = runner.broadcast(head)
        mixtures = (
            runner.submit("expert", _add_expert, shared_head, windows, settings, context.seed)
            for windows in training_sets
        )
        experts, held_out = _cross_validate(examples, encoder, folds, mixtures, context)
        probabilities = examples.average_by_example(held_out, head.calibration.apply(held_out.values))
        card = {"experts": _describe_experts(experts)}
        return FitResult(encoder, replace(head, experts=experts), probabilities, card)


def _create_encoder(settings: ExpertsSettings) -> WindowEncoder:
    window_frames = round(settings.window_s * FRAMES_PER_SECOND)
    hop_frames = max(1, round(window_frames * (1 - settings.overlap)))
    passage_frames = round(settings.decision_s * FRAMES_PER_SECOND)
    return WindowEncoder(window_frames, hop_frames, passage_frames, settings.log_variance)


def _create_training_sets(
    examples: Examples, encoder: WindowEncoder, max_windows: int, context: TaskContext
) -> tuple[list[int], list[Future[LabeledWindows]]]:
    """Return the folds that can be held out without losing a label, and the training sets.

    The first training set has all sampled windows. Each later one excludes one of the folds.
    """
    all_labels = set(examples.label[examples.is_usable])
    folds = []
    masks = [examples.is_usable]
    for fold in np.unique(examples.fold[examples.is_original]).tolist():
        training_mask = examples.is_usable & (examples.fold != fold)
        if set(examples.label[training_mask]) == all_labels:
            folds.append(fold)
            masks.append(training_mask)
    sample = sample_windows(examples, encoder, max_windows, context)
    shared_examples = context.runner.broadcast(examples)
    return folds, [
        context.runner.submit("windows", _select_windows, sample, shared_examples, mask) for mask in masks
    ]


def sample_windows(
    examples: Examples, encoder: WindowEncoder, max_windows: int, context: TaskContext
) -> Future[ExampleRows]:
    """Sample the features of at most about `max_windows` windows. They stay on a worker."""
    frame_counts = (
        examples.duration_s * FRAME_SETTINGS.sample_rate - FRAME_SETTINGS.window_length
    ) // FRAME_SETTINGS.hop_length + 1
    window_counts = (
        np.maximum(frame_counts - encoder.window_frames, 0) // encoder.hop_frames + 1
    ) * examples.is_usable
    fractions = compute_sampling_fractions(window_counts, max_windows, examples.label)
    sampler = SystematicSampler.from_fractions(fractions, window_counts, examples.label, context.seed)
    return context.gather_rows("sample", _sample_partition, examples.partitions, examples, encoder, sampler)


def _sample_partition(
    partition: str, examples: Examples, encoder: WindowEncoder, sampler: SystematicSampler
) -> ExampleRows:
    chunks = []
    for example, frames in examples.read_blocks(partition):
        starts = compute_window_starts(len(frames), encoder.window_frames, encoder.hop_frames)
        nonsilent_counts = count_nonsilent_frames(frames, starts, encoder.window_frames)
        rows = ExampleRows.from_values(example, encoder.compute_features(frames, starts))
        # A silent window is not an example of any label.
        chunks.append(rows[nonsilent_counts >= np.minimum(nonsilent_counts.max(), 1)])
    return sampler.sample_rows(ExampleRows.concatenate(chunks))


def _select_windows(sample: ExampleRows, examples: Examples, mask: BoolArray) -> LabeledWindows:
    """Return the windows of the examples in `mask`, in the order of the label table."""
    order = np.lexsort((sample.example_indices, examples.row[sample.example_indices]))
    rows = sample[order[mask[sample.example_indices[order]]]]
    if not len(rows):
        raise UsageError("windows_per_expert is too small to give any training data")
    return LabeledWindows(
        rows.values,
        examples.label[rows.example_indices],
        examples.group[rows.example_indices],
        len(examples.labels),
    )


def _cross_validate(
    examples: Examples,
    encoder: WindowEncoder,
    folds: list[int],
    mixtures: Iterable[Future[ExpertMixture]],
    context: TaskContext,
) -> tuple[ExpertMixture, ExampleRows]:
    """Return the first of `mixtures`, and each fold's scores from the mixture that was trained without it."""
    final_mixture, *fold_mixtures = context.runner.wait_with_progress(
        "fitting experts", 1 + len(folds), mixtures
    )
    scorers = {
        fold: partial(_score_passages, encoder, mixture.result())
        for fold, mixture in zip(folds, fold_mixtures, strict=True)
    }
    return final_mixture.result(), score_folds(examples, scorers, encoder.passage_frames, context)


def _score_passages(encoder: WindowEncoder, experts: ExpertMixture, passages: list[Frames]) -> FloatArray:
    return score_passages(experts, encoder.encode(passages))


def _select_replay_windows(windows: LabeledWindows) -> LabeledWindows:
    """Return evenly spaced windows of each label."""
    selected_indices = []
    for label in range(windows.class_count):
        indices = np.flatnonzero(windows.labels == label)
        selected_indices.append(indices[:: len(indices) // _MAX_REPLAY_WINDOWS_PER_LABEL + 1])
    return windows[np.concatenate(selected_indices)]


def _add_expert(
    head: ExpertsHead, windows: LabeledWindows, hyperparameters: ExpertsHyperparameters, seed: int
) -> ExpertMixture:
    if len(np.unique(windows.labels)) < windows.class_count:
        # An expert that is trained without a label never predicts it, so the stored windows are replayed.
        labels = np.concatenate([windows.labels, head.replay_labels])
        features = np.concatenate([windows.features, head.replay_windows])
        windows = LabeledWindows(features, labels, labels, windows.class_count)
        # Replay distorts the class frequencies, so balancing would down-weight the new examples' labels.
        hyperparameters = replace(hyperparameters, balance=False)
    standardized = windows.standardize(head.experts.standardizer)
    return head.experts.add_expert(
        fit_single_expert(standardized, hyperparameters, seed + len(head.experts.members))
    )


def _describe_experts(experts: ExpertMixture) -> dict[str, object]:
    return {
        "count": len(experts.members),
        "combination": experts.combination,
        "weights": experts.weights.tolist(),
        "gated": experts.gate is not None,
    }
