"""The `fisher-svm` method: mixtures, Fisher vectors, PCA and SVMs (Moreno and Rifkin, section 4.2)."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, override

import numpy as np

from earsift.arrays import FloatArray, normalize_l2
from earsift.audio.features.cepstra import CepstraSettings
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import ExampleRows, Examples
from earsift.commands.train.cross_validation import list_validation_folds
from earsift.commands.train.distributed_em import (
    PAPER_MIXTURE_SETTINGS,
    MixtureSettings,
    MixtureSpec,
    create_class_specs,
    describe_mixtures,
    fit_mixtures,
)
from earsift.commands.train.methods.method import FitResult, Method
from earsift.commands.train.sampling import SystematicSampler, compute_sampling_fractions
from earsift.commands.train.svm_search import SVMSettings, search_svm
from earsift.commands.train.vector_shards import fit_projection, read_projected_sample, write_vector_shards
from earsift.errors import UsageError
from earsift.models.base import Encoder, Head
from earsift.models.fisher.gmm import merge_mixtures
from earsift.models.fisher.pca import Projection
from earsift.models.fisher.vectors import FisherEncoder, FisherScores, MixtureParameter, Scaling
from earsift.models.neural.extension import EmbeddingHead, TextureEncoder, ensure_embedding
from earsift.models.neural.fused import FusedEncoder
from earsift.settings import require_setting
from earsift.store.models import BUNDLED_MODELS, load_model

log = logging.getLogger(__name__)

# With few groups, a class gets one component per _RECORDINGS_PER_COMPONENT, but at least _MIN_COMPONENTS.
_MIN_COMPONENTS = 8
_RECORDINGS_PER_COMPONENT = 10


@dataclass(frozen=True)
class FisherSVMSettings(MixtureSettings):
    """The defaults are tuned for accuracy. The `paper` preset has the published values."""

    components: int = 32  # per class
    cepstra: CepstraSettings = field(default_factory=lambda: CepstraSettings(deltas=2))
    pooled: bool = False  # fit one mixture, of the same total size, to all classes together
    few_groups: int = 30  # with fewer groups per class, pool the classes and use fewer components
    scores: tuple[MixtureParameter, ...] = ("priors", "means", "variances")
    scaling: Scaling = "normalised"
    dimensions: int = 192  # after PCA; 0 disables PCA
    svm: SVMSettings = field(default_factory=SVMSettings)
    encoder: str | None = None  # a model whose passage vectors replace Fisher vectors; only `svm` applies

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting(
            0 < len(self.scores) == len(set(self.scores)), "scores must be non-empty and have no repeats"
        )
        require_setting(self.few_groups >= 0, "few_groups must be 0 or more")
        require_setting(0 <= self.dimensions <= 2048, "dimensions must be from 0 to 2048")


_PAPER_SVM_SETTINGS = SVMSettings(
    scheme="hybrid", voting=True, balance=False, widths=(1, 4, 16), capacities=(1, 10, 100, 1000, 10_000)
)
_PAPER_SETTINGS = FisherSVMSettings(
    **PAPER_MIXTURE_SETTINGS,
    few_groups=0,
    scores=("means",),
    scaling="raw",
    dimensions=0,
    svm=_PAPER_SVM_SETTINGS,
)


class _EncodedDataset(NamedTuple):
    encoder: Encoder
    shard_urls: list[str]
    projection: Projection | None  # part of `encoder`, but not yet applied to the shards
    card: dict[str, Any]


class FisherSVMMethod(Method[FisherSVMSettings]):
    """SVMs on Fisher vectors, or on the vectors of an existing model's encoder."""

    defaults = FisherSVMSettings()
    presets: ClassVar = {"paper": _PAPER_SETTINGS}
    relative_cost = 1

    @override
    def check_settings(self, settings: FisherSVMSettings) -> None:
        if settings.encoder is not None:
            load_model(settings.encoder)
            if settings != FisherSVMSettings(svm=settings.svm, encoder=settings.encoder):
                raise UsageError("with `encoder`, only the settings under `svm` can be changed")

    @override
    def fit(self, examples: Examples, settings: FisherSVMSettings, context: TaskContext) -> FitResult:
        list_validation_folds(examples)  # fails early if a class cannot be validated
        if settings.encoder is None:
            dataset = _fit_fisher_encoder(examples, settings, context)
        else:
            dataset = _reuse_encoder(settings.encoder, examples, context)
        encoder = dataset.encoder

        passage_counts = examples.count_passages(encoder.passage_frames)
        fractions = _compute_svm_fractions(examples, passage_counts, settings.svm)
        sampler = SystematicSampler.from_fractions(fractions, passage_counts, examples.label, context.seed)
        vectors = context.gather_rows(
            "reduce", read_projected_sample, dataset.shard_urls, sampler, dataset.projection
        )
        embedding_start = None
        if isinstance(encoder, FusedEncoder | TextureEncoder):
            embedding_start = encoder.embedding_start
            vectors = context.runner.submit("embeddings", _select_embeddings, vectors, embedding_start)

        result = search_svm(vectors, examples, settings.svm, context)
        head: Head = result.head
        if embedding_start is not None:
            head = EmbeddingHead(result.head, embedding_start, result.head.svms.support_vectors.shape[1])
        sampled_fraction = round(float(np.average(fractions, weights=passage_counts)), 4)
        card = dataset.card | {"svm": result.card | {"share_of_passages": sampled_fraction}}
        return FitResult(
            encoder, head, result.held_out_probabilities, card, held_out_labels=result.held_out_labels
        )


def _fit_fisher_encoder(
    examples: Examples, settings: FisherSVMSettings, context: TaskContext
) -> _EncodedDataset:
    specs = _create_mixture_specs(examples, settings)
    states = fit_mixtures(examples, specs, settings, context)
    mixture = merge_mixtures([state.mixture for state in states]).astype(np.float32)
    scores = FisherScores(mixture, settings.scores, settings.scaling)
    encoder = FisherEncoder(settings.cepstra, scores, settings.passage_frames)
    shard_urls = write_vector_shards(examples, encoder, context)
    projection = None
    if settings.dimensions:
        projection = fit_projection(shard_urls, scores, settings.dimensions, context)
        encoder = replace(encoder, projection=projection)
    return _EncodedDataset(encoder, shard_urls, projection, {"mixtures": describe_mixtures(specs, states)})


def _reuse_encoder(model_name: str, examples: Examples, context: TaskContext) -> _EncodedDataset:
    model = load_model(model_name)
    if model.method == "fused" and model_name not in BUNDLED_MODELS:
        log.warning(
            "the encoder of %s was fitted to its labels, so held-out scores are too high "
            "for any recording that it was trained on",
            model.name,
        )
    encoder = ensure_embedding(model.encoder)
    shard_urls = write_vector_shards(examples, encoder, context)
    return _EncodedDataset(encoder, shard_urls, None, {"encoder_of": model.name})


def _select_embeddings(rows: ExampleRows, first_column: int) -> ExampleRows:
    return replace(rows, values=normalize_l2(rows.values[:, first_column:]))


def _compute_svm_fractions(
    examples: Examples, passage_counts: FloatArray, settings: SVMSettings
) -> FloatArray:
    """Return the fraction of each example's passages to use. With `balance`, large classes shrink first."""
    strata = examples.label if settings.balance else np.zeros_like(examples.label)
    stratum_sizes = np.bincount(strata, passage_counts).astype(float)
    return compute_sampling_fractions(stratum_sizes, settings.passages)[strata]


def _create_mixture_specs(examples: Examples, settings: FisherSVMSettings) -> list[MixtureSpec]:
    """Return one mixture per class, or a single pooled one.

    Fisher scores sum to zero over the data that the mixture was fitted to. If a class with few groups has its
    own mixture, a held-out group's scores correlate negatively with those of the class's other groups, and
    cross-validated accuracy is below chance.
    """
    label_count = len(examples.labels)
    is_original = examples.is_original
    n_components = settings.components
    group_count = np.unique([examples.label[is_original], examples.group[is_original]], axis=1).shape[1]
    if group_count < settings.few_groups * label_count:
        supported_components = int(is_original.sum()) // (_RECORDINGS_PER_COMPONENT * label_count)
        n_components = min(n_components, max(_MIN_COMPONENTS, supported_components))
    elif not settings.pooled:
        return create_class_specs(examples, examples.is_usable, n_components)
    return [MixtureSpec("the table", examples.is_usable, n_components * label_count, label_count)]
