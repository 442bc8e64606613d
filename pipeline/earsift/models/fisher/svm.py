"""Kernel SVMs, and the three multiclass schemes of Moreno and Rifkin (section 4.2)."""

import itertools
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal, override

import numpy as np

from earsift.arrays import FloatArray, IntArray
from earsift.models.base import Head
from earsift.models.calibration import Calibration
from earsift.models.schema import make_key_metadata, register_schema

MulticlassScheme = Literal["one-vs-one", "one-vs-all", "hybrid"]
KernelKind = Literal["gaussian", "polynomial"]

_BATCH_SIZE = 256  # bounds the number of kernel matrix rows in memory


def compute_squared_norms(vectors: FloatArray) -> FloatArray:
    """Return the squared Euclidean norm of each row of `vectors`."""
    return np.square(vectors).sum(axis=1)


@register_schema("Kernel", ["kind", "gamma", "degree"])
@dataclass(frozen=True)
class Kernel:
    """The kernel exp(-gamma |x - y|²) or (gamma x·y + 1) ** degree."""

    kind: KernelKind
    gamma: float
    degree: int = 2

    def apply_inplace(
        self, products: FloatArray, row_squared_norms: FloatArray, column_squared_norms: FloatArray
    ) -> FloatArray:
        """Overwrite the inner `products` with kernel values, and return them."""
        if self.kind == "polynomial":
            products *= self.gamma
            products += 1
            return np.power(products, self.degree, out=products)
        products *= 2
        products -= row_squared_norms[:, None]
        products -= column_squared_norms
        products *= self.gamma
        return np.exp(products, out=products)


@register_schema("Machines", ["kernel", "support", "weights", "bias"])
@dataclass(frozen=True, eq=False)
class BinarySVMs:
    """Binary SVMs that share support vectors: decisions = kernel(x, support_vectors) @ weights.T + bias."""

    kernel: Kernel
    support_vectors: FloatArray = field(metadata=make_key_metadata("support"))
    weights: FloatArray  # the dual coefficients: (n_svms, n_support_vectors)
    bias: FloatArray  # (n_svms,)

    @classmethod
    def from_solution(
        cls, kernel: Kernel, support_vectors: FloatArray, weights: FloatArray, bias: FloatArray
    ) -> BinarySVMs:
        """Build the SVMs, storing `support_vectors` as float16 if that is lossless."""
        with np.errstate(over="ignore"):
            half_precision = support_vectors.astype(np.float16)
        if np.array_equal(half_precision, support_vectors):
            support_vectors = half_precision
        return cls(kernel, support_vectors, weights, bias)

    @cached_property
    def _vectors_and_squared_norms(self) -> tuple[FloatArray, FloatArray]:
        support_vectors = self.support_vectors.astype(
            np.promote_types(self.support_vectors.dtype, np.float32)
        )
        return support_vectors, compute_squared_norms(support_vectors)

    def decision_function(self, vectors: FloatArray) -> FloatArray:
        """Return decision values of shape (n_samples, n_svms), positive for each SVM's positive class."""
        support_vectors, squared_norms = self._vectors_and_squared_norms
        decisions = np.empty((len(vectors), len(self.bias)))
        for start in range(0, len(vectors), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            batch = np.ascontiguousarray(vectors[rows], support_vectors.dtype)
            # One product per row: in a matrix product, BLAS rounding depends on the row's position.
            products = (support_vectors @ batch[:, :, None])[:, :, 0]
            kernel_values = self.kernel.apply_inplace(products, compute_squared_norms(batch), squared_norms)
            decisions[rows] = (self.weights @ kernel_values[:, :, None])[:, :, 0] + self.bias
        return decisions


@cache
def build_code_matrix(scheme: MulticlassScheme, label_count: int) -> IntArray:
    """Return the (n_svms, n_labels) code matrix: 1 for positive classes, -1 for negative and 0 for unused.

    The hybrid scheme has its one-vs-all rows first. Two classes need one SVM in every scheme.
    """
    identity = np.eye(label_count, dtype=int)
    label_pairs = itertools.combinations(range(label_count), 2)
    one_vs_one = np.array([identity[positive] - identity[negative] for positive, negative in label_pairs])
    if label_count == 2 or scheme == "one-vs-one":
        return one_vs_one
    one_vs_all = 2 * identity - 1
    if scheme == "one-vs-all":
        return one_vs_all
    return np.vstack([one_vs_all, one_vs_one])


def compute_class_scores(decisions: FloatArray, scheme: MulticlassScheme, label_count: int) -> FloatArray:
    """Return each class's one-vs-all decision, its lowest one-vs-one decision, or (hybrid) their sum."""
    code_matrix = build_code_matrix(scheme, label_count)
    scores: FloatArray
    if label_count == 2 or scheme == "one-vs-one":
        one_vs_all_count = 0
        scores = np.zeros((len(decisions), label_count))
    else:
        one_vs_all_count = label_count
        scores = decisions[:, :label_count].copy()
    if len(code_matrix) > one_vs_all_count:
        for label, signs in enumerate(code_matrix[one_vs_all_count:].T):
            pair_indices = np.flatnonzero(signs)
            margins = decisions[:, one_vs_all_count + pair_indices] * signs[pair_indices]
            scores[:, label] += margins.min(axis=1)
    return scores


def select_by_vote(decisions: FloatArray, scheme: MulticlassScheme, label_count: int) -> int | None:
    """Apply the paper's decision rule to one sample's `decisions`. Return None if it is ambiguous."""
    if label_count > 2 and scheme != "one-vs-one":
        positive_labels = np.flatnonzero(decisions[:label_count] > 0)
        if len(positive_labels) == 1:
            return int(positive_labels[0])
        if scheme == "hybrid":
            return select_by_vote(decisions[label_count:], "one-vs-one", label_count)
        return None
    signs = np.where(decisions > 0, 1, -1)
    vote_counts = (build_code_matrix("one-vs-one", label_count) == signs[:, None]).sum(axis=0)
    winners = np.flatnonzero(vote_counts == vote_counts.max())
    return int(winners[0]) if len(winners) == 1 else None


def select_by_vote_or_chance(
    decisions: FloatArray, scheme: MulticlassScheme, label_count: int, seed: int
) -> int:
    """Apply `select_by_vote`. As in the paper, an ambiguous sample gets a random label, drawn from `seed`."""
    winner = select_by_vote(decisions, scheme, label_count)
    if winner is None:
        return int(np.random.default_rng(seed % 2**64).integers(label_count))
    return winner


@register_schema("SVMHead", ["machines", "scheme", "calibration", "voting"])
@dataclass(frozen=True, eq=False)
class SVMHead(Head):
    """Outputs calibrated probabilities. With `voting`, the paper's decision rule selects the label."""

    svms: BinarySVMs = field(metadata=make_key_metadata("machines"))
    scheme: MulticlassScheme
    calibration: Calibration
    voting: bool = False

    @override
    def predict(self, vectors: FloatArray) -> FloatArray:
        decisions = self.svms.decision_function(vectors)
        scores = compute_class_scores(decisions, self.scheme, len(self.calibration.bias))
        probabilities = self.calibration.apply(scores)
        if self.voting:
            return np.hstack([probabilities, decisions])
        return probabilities

    @override
    def select_label(self, outputs: FloatArray, label_count: int, seed: int) -> int:
        if self.voting:
            return select_by_vote_or_chance(outputs[label_count:], self.scheme, label_count, seed)
        return super().select_label(outputs, label_count, seed)
