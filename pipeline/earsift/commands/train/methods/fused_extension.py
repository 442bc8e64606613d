"""Extending a fused model with a kernel expert on its embeddings.

A fused model stores a reference sample, serialized as `background`: the vectors of about 1,000 of its
training passages. It calibrates distances, and limits how many unrelated predictions a new expert may change.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np

from earsift.arrays import BoolArray, FloatArray, normalize_l2
from earsift.audio.features.frames import convert_db_to_levels, convert_levels_to_db
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import ExampleRows, Examples
from earsift.commands.train.augmentations import AugmentationSettings, augment_source, simulate_channel
from earsift.commands.train.methods.method import FitResult
from earsift.commands.train.sampling import SystematicSampler, compute_sampling_fractions
from earsift.errors import UsageError
from earsift.models.base import Encoder
from earsift.models.model import Model
from earsift.models.neural.extension import (
    EmbeddingWhitener,
    ExtendedHead,
    KernelCorrection,
    ReferenceSampleHead,
    ensure_embedding,
)
from earsift.models.neural.fused import FusedEncoder, FusedHead
from earsift.settings import require_setting

log = logging.getLogger(__name__)

_REFERENCE_PASSAGES = 1000
_TARGET_TRAINING_PASSAGES = 2000  # each adds a little time to every later prediction
_MAX_TRAINING_PASSAGES = 2 * _TARGET_TRAINING_PASSAGES  # every recording contributes at least one
_MAX_PASSAGES_PER_RECORDING = 60
_MIN_RELATIVE_WEIGHT = 0.1  # of a passage, relative to the largest weight in its recording
_AUGMENTED_PAIR_COUNT = 200  # these calibrate distances for a model without a reference sample


@dataclass(frozen=True)
class ExtensionSettings:
    """The maximum fraction of the reference sample whose prediction may change to any one label."""

    reach: float = 0.002  # for a label that the model already has
    new_reach: float = 0.02  # for a new label

    def __post_init__(self) -> None:
        require_setting(
            0 <= self.reach <= 1 and 0 <= self.new_reach <= 1, "reach and new_reach must be from 0 to 1"
        )


def attach_reference_sample(
    head: FusedHead, encoder: FusedEncoder, examples: Examples, context: TaskContext
) -> FusedHead:
    """Return `head` with a class-balanced reference sample, if `encoder` computes embeddings."""
    if encoder.network is None:
        return head
    originals = examples.select(examples.is_original)
    passage_counts = originals.count_passages(encoder.passage_frames)
    fractions = compute_sampling_fractions(passage_counts, _REFERENCE_PASSAGES, examples.label)
    sampler = SystematicSampler.from_fractions(fractions, passage_counts, examples.label, context.seed)
    chunks = context.map_tasks(
        "encoding the background", _encode_reference_sample, examples.partitions, originals, encoder, sampler
    )
    reference_vectors = ExampleRows.concatenate(chunks).values.astype(np.float16)
    return ReferenceSampleHead(
        head.weights, head.bias, head.first_calibration, head.extras, reference_vectors
    )


def _encode_reference_sample(
    partition: str, examples: Examples, encoder: Encoder, sampler: SystematicSampler
) -> ExampleRows:
    rows = sampler.sample_rows(examples.read_passages(partition, encoder.passage_frames))
    return rows.encode_passages(encoder.encode)


def extend_model(
    model: Model, examples: Examples, settings: ExtensionSettings, context: TaskContext
) -> FitResult:
    """Add one expert to `model`, leaving its encoder and earlier experts unchanged."""
    encoder = ensure_embedding(model.encoder)
    rows = _encode_examples(examples, encoder, context)
    head = _create_extended_head(model, encoder, examples, context)
    base_label_count = len(model.labels)
    label_count = len(examples.labels)
    points = head.compute_points(rows.values)
    base_probabilities = head.predict(rows.values)[:, :base_label_count]
    row_labels = examples.label[rows.example_indices]
    training_mask = _select_training_passages(rows, base_probabilities, examples)
    earlier_points = head.experts[-1].points if head.experts else points[:0]
    is_original_label = np.arange(label_count) < len(head.fused.bias)
    max_changed_fractions = np.where(is_original_label, settings.reach, settings.new_reach)

    reference_vectors = _get_reference_vectors(head.fused)
    if reference_vectors is None:
        log.warning(
            "%s has no background sample, so only audio very similar to the examples changes", model.name
        )
    else:
        reference_points = head.compute_points(reference_vectors)
        reference_probabilities = head.predict(reference_vectors)[:, :base_label_count]

    def fit_expert(mask: BoolArray) -> KernelCorrection:
        targets = np.eye(label_count)[row_labels[mask]]
        expert = KernelCorrection.fit(points[mask], targets, earlier_points, head.whitener.kernel_baseline)
        if reference_vectors is None:
            return expert
        return expert.fit_thresholds(reference_points, reference_probabilities, max_changed_fractions)

    row_folds = examples.fold[rows.example_indices]
    held_out_probabilities = np.full((len(rows), label_count), np.nan)
    for fold in np.unique(row_folds):
        in_fold = row_folds == fold
        if set(row_labels[training_mask & ~in_fold]) == set(row_labels[training_mask]):
            fold_expert = fit_expert(training_mask & ~in_fold)
            held_out_probabilities[in_fold] = fold_expert.update_probabilities(
                base_probabilities[in_fold], points[in_fold]
            )

    expert = fit_expert(training_mask)
    card = {
        "experts": len(head.experts) + 1,
        "passages": int(training_mask.sum()),
        "new_labels": list(examples.labels[base_label_count:]),
        # The size of the reference sample. `background_changed` is the fraction whose label changes.
        "background": 0 if reference_vectors is None else len(reference_vectors),
    }
    if reference_vectors is not None:
        revised_labels = expert.update_probabilities(reference_probabilities, reference_points).argmax(axis=1)
        is_changed = revised_labels != reference_probabilities.argmax(axis=1)
        card["background_changed"] = round(float(is_changed.mean()), 4)
    return FitResult(
        encoder,
        replace(head, experts=(*head.experts, expert)),
        examples.average_by_example(rows, held_out_probabilities),
        {"extension": card},
        model.extras,
    )


def _get_reference_vectors(head: FusedHead) -> FloatArray | None:
    return head.background.astype(np.float32) if isinstance(head, ReferenceSampleHead) else None


def _create_extended_head(
    model: Model, encoder: Encoder, examples: Examples, context: TaskContext
) -> ExtendedHead:
    """Return the head of `model` as an `ExtendedHead`, fitting its whitener on the first extension."""
    head = model.head
    if isinstance(head, ExtendedHead):
        return head
    if not (isinstance(model.encoder, FusedEncoder) and isinstance(head, FusedHead)):
        raise UsageError(f"{model.name} does not have the encoder and head of the fused method")
    embedding_start = model.encoder.embedding_start
    reference_vectors = _get_reference_vectors(head)
    if reference_vectors is not None:
        whitener = EmbeddingWhitener.from_reference_sample(
            normalize_l2(reference_vectors[:, embedding_start:])
        )
    else:
        chunks = context.map_tasks(
            "augmenting", _encode_augmented_pairs, examples.partitions, examples, encoder, context.seed
        )
        pairs = normalize_l2(ExampleRows.concatenate(chunks).values[:, :, embedding_start:])
        whitener = EmbeddingWhitener.from_augmentations(pairs[:, 0], pairs[:, 1])
    return ExtendedHead(head, embedding_start, whitener, ())


def _encode_examples(examples: Examples, encoder: Encoder, context: TaskContext) -> ExampleRows:
    """Encode about _TARGET_TRAINING_PASSAGES passages, balanced by class."""
    passage_counts = examples.count_passages(encoder.passage_frames)
    capped_counts = np.minimum(passage_counts, _MAX_PASSAGES_PER_RECORDING)
    capped_fractions = compute_sampling_fractions(capped_counts, _TARGET_TRAINING_PASSAGES, examples.label)
    fractions = capped_fractions * capped_counts / np.maximum(passage_counts, 1)
    return ExampleRows.concatenate(
        context.map_tasks("encoding", _encode_partition, examples.partitions, examples, encoder, fractions)
    )


def _encode_partition(
    partition: str, examples: Examples, encoder: Encoder, fractions: FloatArray
) -> ExampleRows:
    """Encode evenly spaced passages, at least one per recording. Nearly silent ones are skipped."""
    rows = examples.read_passages(partition, encoder.passage_frames)
    selected_indices = []
    for example in np.unique(rows.example_indices):
        indices = np.flatnonzero(rows.example_indices == example)
        count = max(1, round(len(indices) * fractions[example]))
        weights = rows.weight[indices]
        indices = indices[weights >= _MIN_RELATIVE_WEIGHT * weights.max()]
        positions = ((np.arange(count) + 0.5) * len(indices) / count).astype(int)
        selected_indices += sorted(set(indices[positions]))
    return rows[np.array(selected_indices, np.int64)].encode_passages(encoder.encode)


def _select_training_passages(
    rows: ExampleRows, base_probabilities: FloatArray, examples: Examples
) -> BoolArray:
    """Return a mask of the `rows` to train on.

    If the base model labels a recording correctly, passages with another prediction, such as a jingle in
    speech, are excluded and keep that prediction. If this excludes every passage of a recording,
    all of them are included instead.
    """
    is_recording_correct = (
        examples.average_by_example(rows, base_probabilities).argmax(axis=1) == examples.label
    )
    is_passage_correct = base_probabilities.argmax(axis=1) == examples.label[rows.example_indices]
    mask = ~is_recording_correct[rows.example_indices] | is_passage_correct
    passage_count = int(mask.sum())
    if passage_count > _MAX_TRAINING_PASSAGES:
        raise UsageError(
            f"{passage_count:,} examples exceed the limit of {_MAX_TRAINING_PASSAGES:,} for one expert; "
            "train a new model instead, such as with --set encoder=content"
        )
    return mask | ~np.isin(rows.example_indices, rows.example_indices[mask])


def _encode_augmented_pairs(partition: str, examples: Examples, encoder: Encoder, seed: int) -> ExampleRows:
    """Return random passages with values of shape (2, n_features): the original and an augmented copy."""
    rows = examples.read_passages(partition, encoder.passage_frames)
    if not len(rows):
        return rows
    rng = np.random.default_rng(seed)
    pair_count = -(-_AUGMENTED_PAIR_COUNT // len(examples.partitions))
    probabilities = rows.weight / rows.weight.sum(dtype=float)
    row_indices, inverse = np.unique(rng.choice(len(rows), pair_count, p=probabilities), return_inverse=True)
    originals = list(rows.values[row_indices])
    settings = AugmentationSettings(lead_in=0)
    augmented = []
    for index in inverse:
        powers = 10 ** (augment_source(convert_levels_to_db(originals[index]), settings, rng) / 10)
        augmented.append(convert_db_to_levels(simulate_channel(powers, settings, rng)))
    vectors = np.stack([encoder.encode(originals)[inverse], encoder.encode(augmented)], axis=1)
    return replace(rows[row_indices[inverse]], values=vectors)
