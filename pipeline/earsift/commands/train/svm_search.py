"""Grid search over an SVM's kernel width and C by grouped cross-validation, followed by the final fit."""

import logging
import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from earsift.arrays import BoolArray, FloatArray, IntArray
from earsift.cluster.runner import Future
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import ExampleRows, Examples
from earsift.commands.train.cross_validation import compute_sample_weights, select_validation_folds
from earsift.errors import UsageError
from earsift.models.calibration import Calibration, calibrate, log_loss
from earsift.models.fisher.svm import (
    KernelKind,
    MulticlassScheme,
    SVMHead,
    build_code_matrix,
    compute_class_scores,
    select_by_vote_or_chance,
)
from earsift.models.fisher.svm_fitting import (
    CONVERGENCE_WARNING,
    ExactSolver,
    NystroemSolver,
    SVMProblem,
    SVMSolver,
    make_scaled_kernel,
)
from earsift.settings import require_setting

log = logging.getLogger(__name__)

MIN_HELD_OUT_RECORDINGS = 4_000  # no further fold is validated once this many are held out


@dataclass(frozen=True)
class SVMSettings:
    """The SVM and its search grid, which is every combination of `widths` and `capacities`."""

    kernel: KernelKind = "gaussian"
    degree: int = 2  # of a polynomial kernel
    scheme: MulticlassScheme = "one-vs-one"
    voting: bool = False  # predict by the paper's voting rule instead of the largest probability
    balance: bool = True  # weight the classes equally, and the sources more evenly
    widths: tuple[float, ...] = (0.25, 0.5, 2.0)  # kernel widths, relative to the scale of the vectors
    capacities: tuple[float, ...] = (1.0, 4.0)  # values of C
    exact_passages: int = 8_000  # with more passages, the Nyström approximation replaces the exact kernel
    landmarks: int = 2_000  # of the Nyström approximation
    passages: int = 100_000  # with more passages, the SVM is fitted to a systematic sample

    def __post_init__(self) -> None:
        for name, values in (("widths", self.widths), ("capacities", self.capacities)):
            require_setting(
                values and all(0 < value < math.inf for value in values),
                f"{name} must be a list of numbers above 0",
            )
        require_setting(min(self.widths) >= 1e-4, "widths must be at least 0.0001")
        require_setting(1 <= self.degree <= 5, "degree must be from 1 to 5")
        require_setting(
            min(self.landmarks, self.passages) >= 10, "landmarks and passages must be at least 10"
        )


@dataclass(frozen=True, eq=False)
class SVMSearchResult:
    """The fitted SVM classifier, and the held-out predictions at its kernel width and C."""

    head: SVMHead
    held_out_probabilities: FloatArray  # (n_examples, n_labels)
    held_out_labels: IntArray | None  # only with `voting`
    card: dict[str, Any]
    converged: bool


def search_svm(
    vectors: Future[ExampleRows], examples: Examples, settings: SVMSettings, context: TaskContext
) -> SVMSearchResult:
    """Run one task per kernel width and one for the final fit. The `vectors` stay on the workers."""
    runner = context.runner
    folds = select_validation_folds(examples, np.flatnonzero(examples.is_original), MIN_HELD_OUT_RECORDINGS)
    search = runner.submit(
        "grid", _GridSearch, vectors, runner.broadcast(examples), settings, folds, context.seed
    )
    futures = (
        runner.submit("svm-folds", _GridSearch.validate_width, search, width) for width in settings.widths
    )
    decisions = runner.wait_with_progress("validating SVMs", len(settings.widths), futures)
    result = runner.submit("svm", _GridSearch.refit_best, search, decisions).result()
    if not result.converged:
        log.warning(CONVERGENCE_WARNING)
    return result


class _GridPoint(NamedTuple):
    width: float
    C: float
    loss: float
    decisions: FloatArray
    calibration: Calibration
    probabilities: FloatArray


@dataclass(frozen=True, eq=False)
class _GridSearch:
    vectors: ExampleRows
    examples: Examples
    settings: SVMSettings
    folds: list[int]
    seed: int

    def validate_width(self, width: float) -> FloatArray:
        """Return the decision values of all folds, with shape (n_C, n_held_out_passages, n_binary_svms)."""
        solver = self._create_solver(width)
        row_folds = self.examples.fold[self.vectors.example_indices]
        fold_decisions = []
        for fold in self.folds:
            problem = self._create_problem(row_folds != fold)
            fold_decisions.append(
                solver.fit_and_score(problem, self.settings.capacities, self._get_held_out_mask(fold))
            )
        return np.hstack(fold_decisions)

    def refit_best(self, decisions_by_width: list[FloatArray]) -> SVMSearchResult:
        """Fit the grid point with the lowest held-out log loss to all passages."""
        settings = self.settings
        held_out = ExampleRows.concatenate(
            [self.vectors[self._get_held_out_mask(fold)] for fold in self.folds]
        )
        grid = self._score_grid(held_out, decisions_by_width)
        # On a few thousand recordings, accuracy is too noisy to rank the grid points.
        best = min(grid, key=attrgetter("loss"))

        solver = self._create_solver(best.width)
        svms = solver.fit(self._create_problem(np.ones(len(self.vectors), bool)), best.C)
        held_out_labels = None
        if settings.voting:
            label_count = len(self.examples.labels)
            mean_decisions = self.examples.average_by_example(held_out, best.decisions)
            held_out_labels = np.array(
                [
                    select_by_vote_or_chance(row, settings.scheme, label_count, seed)
                    for seed, row in enumerate(mean_decisions)
                ]
            )
        support_count = len(svms.support_vectors)
        is_exact = isinstance(solver, ExactSolver)
        card = {
            "width": best.width,
            "capacity": best.C,
            "passages": len(self.vectors),
            "support_vectors": support_count,
            "approximation": None if is_exact else f"Nyström, with {support_count} landmarks",
            "grid": [
                {"width": point.width, "capacity": point.C, "log_loss": round(point.loss, 4)}
                for point in grid
            ],
        }
        head = SVMHead(svms, settings.scheme, best.calibration, settings.voting)
        probabilities = self.examples.average_by_example(held_out, best.probabilities)
        return SVMSearchResult(head, probabilities, held_out_labels, card, solver.converged)

    def _score_grid(self, held_out: ExampleRows, decisions_by_width: list[FloatArray]) -> list[_GridPoint]:
        settings = self.settings
        true_labels = self.examples.label[held_out.example_indices]
        weights = compute_sample_weights(self.examples, held_out, balance=settings.balance)
        grid = []
        for width, width_decisions in zip(settings.widths, decisions_by_width, strict=True):
            for C, decisions in zip(settings.capacities, width_decisions, strict=True):
                scores = compute_class_scores(decisions, settings.scheme, len(self.examples.labels))
                calibration = calibrate(scores, true_labels, weights)
                probabilities = calibration.apply(scores)
                loss = log_loss(probabilities, true_labels, weights)
                grid.append(_GridPoint(width, C, loss, decisions, calibration, probabilities))
        return grid

    def _get_held_out_mask(self, fold: int) -> BoolArray:
        return (self.examples.is_original & (self.examples.fold == fold))[self.vectors.example_indices]

    def _create_solver(self, width: float) -> SVMSolver:
        kernel = make_scaled_kernel(self.vectors.values, self.settings.kernel, width, self.settings.degree)
        if len(self.vectors) <= self.settings.exact_passages:
            return ExactSolver(self.vectors.values, kernel)
        return NystroemSolver(self.vectors.values, kernel, self.settings.landmarks, self.seed)

    def _create_problem(self, training_mask: BoolArray) -> SVMProblem:
        """Return the binary targets and sample weights, which are zero outside `training_mask`."""
        labels = self.examples.labels
        true_labels = self.examples.label[self.vectors.example_indices]
        class_counts = np.bincount(true_labels[training_mask], minlength=len(labels))
        if not class_counts.all():
            raise UsageError(
                f"a sample of {self.settings.passages:,} passages has too few of the class "
                f"{labels[class_counts.argmin()]!r}; increase svm.passages"
            )
        weights = np.zeros(len(training_mask))
        weights[training_mask] = compute_sample_weights(
            self.examples, self.vectors[training_mask], balance=self.settings.balance
        )
        return SVMProblem(build_code_matrix(self.settings.scheme, len(labels))[:, true_labels], weights)
