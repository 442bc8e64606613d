"""One trial of Moreno and Rifkin: Bayes' rule on a fold, or Fisher SVMs on a split."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import add, itemgetter

import numpy as np

from earsift.arrays import BoolArray, FloatArray, IntArray
from earsift.audio.features.cepstra import CepstraSettings, compute_cepstra
from earsift.audio.features.frames import FRAMES_PER_SECOND
from earsift.cluster.runner import Future
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import ExampleRows, Examples
from earsift.commands.papers.experiment import PaperSettings, TrialResult
from earsift.commands.train.sampling import SystematicSampler
from earsift.errors import UsageError
from earsift.models.fisher import em, gmm, svm
from earsift.models.fisher.gmm import GaussianMixture, SufficientStatistics
from earsift.models.fisher.svm_fitting import ExactSolver, SVMProblem, make_scaled_kernel
from earsift.models.fisher.vectors import FisherScores, MixtureParameter, Scaling
from earsift.settings import require_setting

CEPSTRA_SETTINGS = CepstraSettings()  # the paper's 26 features


@dataclass(frozen=True)
class MorenoSettings(PaperSettings):
    """The paper's parameter grids, and limits that it does not specify."""

    folds: int = 10
    components: tuple[int, ...] = (20, 68, 100, 116, 132)  # per class, in Table 2
    fisher_components: int = 68  # per class
    frames: int = 100_000  # the maximum per mixture
    passes: int = 20  # the maximum number of EM iterations
    capacities: tuple[float, ...] = (1, 10, 100, 1000, 10_000)  # the SVM's C
    widths: tuple[float, ...] = (0.5, 2, 8)  # of the kernel, relative to the typical squared distance
    scalings: tuple[Scaling, ...] = ("raw", "normalised")
    recordings: int = 15_000  # the maximum; a larger table is subsampled

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting(self.folds >= 4, f"folds must be at least 4, got {self.folds}")
        require_setting(len(self.scalings) > 0, "scalings must not be empty")
        self.require_positive("components", "fisher_components", "frames", "passes")
        self.require_positive("capacities", "widths", "recordings")


class FoldRole(IntEnum):
    """The purpose of a fold within a split."""

    MIXTURE_TRAINING = 0
    SVM_TRAINING = 1
    VALIDATION = 2  # selects the kernel width, and then joins the SVM training data
    TEST = 3


@dataclass(frozen=True, eq=False)
class SplitStatistics:
    """A split's mixture, and the statistics of its SVM training, validation and test recordings in order."""

    mixture: GaussianMixture
    statistics: list[SufficientStatistics]
    y_true: IntArray
    validation_start: int
    test_start: int


def sample_cepstra(examples: Examples, settings: MorenoSettings, context: TaskContext) -> Future[ExampleRows]:
    """Sample at most about `2 * settings.frames` cepstral frames per class, for all trials to share.

    A split fits its mixtures to half of the folds, hence the factor of 2.
    """
    frame_counts = np.where(examples.is_usable, examples.duration_s * FRAMES_PER_SECOND, 0)
    class_fractions = np.minimum(1, 2 * settings.frames / np.bincount(examples.label, frame_counts))
    sampler = SystematicSampler.from_fractions(
        class_fractions[examples.label], frame_counts, examples.label, settings.seed
    )
    return context.gather_rows("cepstra", _sample_partition, examples.partitions, examples, sampler)


def _sample_partition(partition: str, examples: Examples, sampler: SystematicSampler) -> ExampleRows:
    block_rows = [
        ExampleRows.from_values(example_index, compute_cepstra(frames, CEPSTRA_SETTINGS))
        for example_index, frames in examples.read_blocks(partition)
    ]
    return sampler.sample_rows(ExampleRows.concatenate(block_rows))


def fit_class_mixtures(
    cepstra_sample: ExampleRows,
    examples: Examples,
    is_training: BoolArray,
    component_count: int,
    settings: MorenoSettings,
) -> list[GaussianMixture]:
    """Fit one Gaussian mixture per class to the rows of `cepstra_sample` from the training examples."""
    em_settings = em.EMSettings(passes=settings.passes, frames=settings.frames)
    mixtures = []
    for label_index, label in enumerate(examples.labels):
        is_selected = is_training & (examples.label == label_index)
        features = cepstra_sample.values[is_selected[cepstra_sample.example_indices]]
        if len(features) < 2 * component_count:
            raise UsageError(
                f"label {label!r} has {len(features)} frames, too few for {component_count} components"
            )
        mixtures.append(em.fit_mixture(features, component_count, em_settings, settings.seed).mixture)
    return mixtures


def _iterate_cepstra(examples: Examples, mask: BoolArray) -> Iterator[tuple[int, Iterator[FloatArray]]]:
    """Yield the index of each example in `mask`, with the cepstra of its frame blocks."""
    selected = examples.select(mask)
    for partition in examples.partitions:
        for example_index, blocks in itertools.groupby(selected.read_blocks(partition), itemgetter(0)):
            yield example_index, (compute_cepstra(frames, CEPSTRA_SETTINGS) for _, frames in blocks)


def run_bayes_trial(
    cepstra_sample: ExampleRows, examples: Examples, settings: MorenoSettings, *, fold: int, components: int
) -> TrialResult:
    """Return the accuracy of Bayes' rule (equation 2) on `fold`, with class priors from the file counts."""
    is_training = examples.is_usable & (examples.fold != fold)
    mixtures = fit_class_mixtures(cepstra_sample, examples, is_training, components, settings)
    log_priors = np.log(np.bincount(examples.label[is_training]) / is_training.sum())
    is_correct = []
    for example_index, blocks in _iterate_cepstra(examples, examples.fold == fold):
        block_log_likelihoods = [
            [gmm.compute_log_densities(mixture, block).sum(dtype=float) for mixture in mixtures]
            for block in blocks
        ]
        predicted_label = np.argmax(log_priors + np.sum(block_log_likelihoods, axis=0))
        is_correct.append(predicted_label == examples.label[example_index])
    return {"accuracy": float(np.mean(is_correct))}


def assign_fold_roles(folds: IntArray, fold_count: int, split: int) -> IntArray:
    """Return the `FoldRole` of each of `folds` in `split`. Of ten folds, the roles get 5, 3, 1 and 1."""
    roles = np.full(fold_count, FoldRole.MIXTURE_TRAINING, int)
    roles[0] = FoldRole.TEST
    roles[1] = FoldRole.VALIDATION
    roles[2 : 1 + round(0.4 * fold_count)] = FoldRole.SVM_TRAINING
    return roles[(folds - split) % fold_count]


def compute_split_statistics(
    cepstra_sample: ExampleRows, examples: Examples, settings: MorenoSettings, split: int
) -> SplitStatistics:
    """Fit and merge the class mixtures of `split`, and compute the statistics of the other recordings."""
    roles = assign_fold_roles(examples.fold, settings.folds, split)
    trains_mixture = roles == FoldRole.MIXTURE_TRAINING
    mixture = gmm.merge_mixtures(
        fit_class_mixtures(cepstra_sample, examples, trains_mixture, settings.fisher_components, settings)
    )
    float32_mixture = mixture.astype(np.float32)  # halves the memory of the statistics
    statistics_by_example = {
        example_index: reduce(add, (gmm.compute_statistics(float32_mixture, block) for block in blocks))
        for example_index, blocks in _iterate_cepstra(examples, ~trains_mixture)
    }
    order = sorted(statistics_by_example, key=lambda index: (roles[index], index))
    validation_start, test_start = np.searchsorted(
        roles[order], [FoldRole.VALIDATION, FoldRole.TEST]
    ).tolist()
    ordered_statistics = [statistics_by_example[index] for index in order]
    return SplitStatistics(mixture, ordered_statistics, examples.label[order], validation_start, test_start)


def run_svm_trial(
    data: SplitStatistics,
    settings: MorenoSettings,
    *,
    split: int,
    scaling: Scaling,
    parameter: MixtureParameter,
    degree: int,
) -> TrialResult:
    """Return the test accuracy at each C, using the kernel width with the best validation accuracy.

    A `degree` of 0 selects the Gaussian kernel. `split` only identifies the trial.
    """
    fisher_scores = FisherScores(data.mixture, (parameter,), scaling)
    vectors = np.array([fisher_scores.compute_from_statistics(item) for item in data.statistics], np.float32)
    base_kernel = make_scaled_kernel(
        vectors[: data.validation_start], "polynomial" if degree else "gaussian", 1, degree
    )
    inner_products = vectors @ vectors.T
    class_count = int(data.y_true.max()) + 1
    solvers = {
        width: ExactSolver(
            vectors, svm.Kernel(base_kernel.kind, base_kernel.gamma / width, degree), inner_products
        )
        for width in settings.widths
    }

    def compute_decisions(
        width: float, capacities: Sequence[float], scheme: svm.MulticlassScheme, held_out: slice
    ) -> FloatArray:
        """Fit to the rows before `held_out`, and score it. The shape is (n_capacities, n_rows, n_svms)."""
        targets = svm.build_code_matrix(scheme, class_count)[:, data.y_true]
        sample_weights = (np.arange(len(vectors)) < held_out.start).astype(float)
        return solvers[width].fit_and_score(SVMProblem(targets, sample_weights), capacities, held_out)

    validation = slice(data.validation_start, data.test_start)
    validation_accuracies = np.empty((len(settings.capacities), len(settings.widths)))
    for width_index, width in enumerate(settings.widths):
        validation_accuracies[:, width_index] = [
            score_decisions(decisions, data.y_true[validation], "one-vs-one", class_count)["accuracy"]
            for decisions in compute_decisions(width, settings.capacities, "one-vs-one", validation)
        ]

    test = slice(data.test_start, len(vectors))
    # Only Table 4's variant needs the hybrid scheme, whose SVMs include those of the other two schemes.
    scheme: svm.MulticlassScheme = "hybrid" if parameter == "means" and degree == 0 else "one-vs-one"
    capacity_results = []
    for capacity, accuracies in zip(settings.capacities, validation_accuracies, strict=True):
        width = settings.widths[accuracies.argmax()]
        [decisions] = compute_decisions(width, [capacity], scheme, test)
        scores = _score_schemes(decisions, data.y_true[test], scheme, class_count)
        capacity_results.append(
            {"capacity": capacity, "width": width, "validation": accuracies.max(), **scores}
        )
    return {"capacities": capacity_results}


def _score_schemes(
    decisions: FloatArray, y_true: IntArray, fitted_scheme: svm.MulticlassScheme, class_count: int
) -> TrialResult:
    """Score every multiclass scheme whose SVMs are among those of `fitted_scheme`."""
    pair_count = len(svm.build_code_matrix("one-vs-one", class_count))
    decisions_by_scheme: dict[svm.MulticlassScheme, FloatArray] = {"one-vs-one": decisions[:, -pair_count:]}
    if fitted_scheme == "hybrid":
        decisions_by_scheme["one-vs-all"] = decisions[:, :class_count]
        decisions_by_scheme["hybrid"] = decisions
    return {
        scheme: score_decisions(scheme_decisions, y_true, scheme, class_count)
        for scheme, scheme_decisions in decisions_by_scheme.items()
    }


def score_decisions(
    decisions: FloatArray, y_true: IntArray, scheme: svm.MulticlassScheme, class_count: int
) -> dict[str, float]:
    """Return the accuracy of the paper's voting rule, and the fraction of rows that it decides at random."""
    y_pred = [
        svm.select_by_vote_or_chance(row, scheme, class_count, seed) for seed, row in enumerate(decisions)
    ]
    is_ambiguous = [svm.select_by_vote(row, scheme, class_count) is None for row in decisions]
    return {"accuracy": float(np.mean(y_pred == y_true)), "ambiguous": float(np.mean(is_ambiguous))}
