"""SVM training with scikit-learn: exactly on a kernel matrix, or approximately on Nyström features."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import SGDClassifier
from sklearn.svm import SVC
from sklearn.utils import gen_batches

from earsift.arrays import BoolArray, FloatArray, IntArray
from earsift.models.fisher.svm import BinarySVMs, Kernel, KernelKind, compute_squared_norms

CONVERGENCE_WARNING = "an SVM stopped before it converged; try a lower C (capacity)"

_BATCH_ROWS = 256  # few enough rows of a kernel matrix to stay in the CPU cache
_SGD_EPOCHS = 10  # the weights are averaged over the second half

Solution = tuple[FloatArray, float]  # a coefficient for each column of `SVMSolver.matrix`, and the bias


class SVMProblem(NamedTuple):
    """The training targets of a set of binary SVMs."""

    targets: IntArray  # (n_svms, n_samples): 1, -1, or 0 for a sample that the SVM is not trained on
    sample_weights: FloatArray  # (n_samples,): multiplies C, and 0 excludes the sample


def make_scaled_kernel(vectors: FloatArray, kind: KernelKind, width: float, degree: int = 2) -> Kernel:
    """Return a kernel whose `width` is relative to `vectors`, so that one grid of widths suits any scale.

    At width 1, gamma is the inverse of the typical squared distance between two vectors (Gaussian) or of
    their typical squared norm (polynomial). The typical value is the median, since the unnormalized
    Fisher vectors of long recordings are outliers.
    """
    if kind == "gaussian":
        squared_scales = 2 * compute_squared_norms(vectors - np.median(vectors, axis=0))
    else:
        squared_scales = compute_squared_norms(vectors)
    typical_scale = float(np.median(squared_scales)) or float(squared_scales.mean()) or 1.0
    return Kernel(kind, 1 / (width * typical_scale), degree)


class SVMSolver:
    """Caches the expensive `matrix` of one kernel, for reuse by every fold, SVM and value of C."""

    matrix: FloatArray  # (n_samples, n_columns); decision values are linear in its rows
    converged = True

    def fit_and_score(
        self, problem: SVMProblem, c_values: Sequence[float], rows: BoolArray | slice
    ) -> FloatArray:
        """Fit with each of `c_values`, and return decision values of shape (n_c_values, n_rows, n_svms)."""
        coefficients, bias = self._fit_all(problem, c_values)
        return self.matrix[rows] @ coefficients.astype(self.matrix.dtype).swapaxes(1, 2) + bias[:, None]

    def fit(self, problem: SVMProblem, C: float) -> BinarySVMs:
        """Fit the SVMs of `problem` with the regularization parameter `C`."""
        coefficients, bias = self._fit_all(problem, [C])
        return self._build_svms(coefficients[0], bias[0])

    def _fit_all(self, problem: SVMProblem, c_values: Sequence[float]) -> tuple[FloatArray, FloatArray]:
        """Return coefficients (n_c_values, n_svms, n_columns) and biases (n_c_values, n_svms)."""
        coefficients = np.zeros((len(c_values), len(problem.targets), self.matrix.shape[1]))
        bias = np.zeros(coefficients.shape[:2])
        for svm_index, targets in enumerate(problem.targets):
            solutions = self._fit_binary(targets > 0, abs(targets) * problem.sample_weights, c_values)
            for c_index, solution in enumerate(solutions):
                coefficients[c_index, svm_index], bias[c_index, svm_index] = solution
        return coefficients, bias

    def _fit_binary(
        self, is_positive: BoolArray, weights: FloatArray, c_values: Sequence[float]
    ) -> list[Solution]:
        raise NotImplementedError

    def _build_svms(self, coefficients: FloatArray, bias: FloatArray) -> BinarySVMs:
        raise NotImplementedError


class ExactSolver(SVMSolver):
    """Runs libsvm on the kernel matrix. Pass the inner `products` to share them among kernels."""

    def __init__(self, vectors: FloatArray, kernel: Kernel, products: FloatArray | None = None) -> None:
        self.vectors = vectors
        self.kernel = kernel
        self.matrix = vectors @ vectors.T if products is None else products.copy()
        squared_norms = compute_squared_norms(vectors)
        for rows in gen_batches(len(vectors), _BATCH_ROWS):
            kernel.apply_inplace(self.matrix[rows], squared_norms[rows], squared_norms)

    @override
    def _fit_binary(
        self, is_positive: BoolArray, weights: FloatArray, c_values: Sequence[float]
    ) -> list[Solution]:
        indices = np.flatnonzero(weights)
        submatrix = np.empty((len(indices), len(indices)))  # float64, or SVC would copy it for each C
        for rows in gen_batches(len(indices), _BATCH_ROWS):
            submatrix[rows] = self.matrix[indices[rows]].take(indices, axis=1)
        # A polynomial kernel on unnormalized Fisher vectors can be too ill-conditioned to converge.
        max_iter = max(100_000, 100 * len(indices))
        solutions: list[Solution] = []
        for C in c_values:
            svc = SVC(C=C, kernel="precomputed", shrinking=False, max_iter=max_iter)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                svc.fit(submatrix, is_positive[indices], weights[indices])
            if svc.fit_status_:
                self.converged = False
            coefficients = np.zeros(len(weights))
            coefficients[indices[svc.support_]] = svc.dual_coef_[0]
            solutions.append((coefficients, svc.intercept_[0]))
        return solutions

    @override
    def _build_svms(self, coefficients: FloatArray, bias: FloatArray) -> BinarySVMs:
        is_support = coefficients.any(axis=0)
        return BinarySVMs.from_solution(
            self.kernel, self.vectors[is_support], coefficients[:, is_support], bias
        )


class NystroemSolver(SVMSolver):
    """Fits linear SVMs to Nyström features by SGD, since `LinearSVC` needs six times the memory."""

    def __init__(self, vectors: FloatArray, kernel: Kernel, landmark_count: int, seed: int) -> None:
        self.kernel = kernel
        self.seed = seed
        n_components = min(landmark_count, len(vectors))
        self.nystroem = Nystroem(
            "rbf" if kernel.kind == "gaussian" else "poly",
            gamma=kernel.gamma,
            coef0=1,
            degree=kernel.degree,
            n_components=n_components,
            random_state=seed,
        ).fit(vectors)
        self.matrix = np.empty((len(vectors), n_components), np.float32)
        for rows in gen_batches(len(vectors), 8 * _BATCH_ROWS):
            self.matrix[rows] = self.nystroem.transform(vectors[rows])

    @override
    def _fit_binary(
        self, is_positive: BoolArray, weights: FloatArray, c_values: Sequence[float]
    ) -> list[Solution]:
        # Selecting rows copies them, which is worthwhile only if most rows have zero weight.
        rows = weights > 0 if np.mean(weights > 0) < 0.5 else slice(None)
        features = self.matrix[rows]
        solutions = []
        for C in c_values:
            svm = SGDClassifier(
                alpha=1 / (C * len(features)),
                max_iter=_SGD_EPOCHS,
                tol=None,
                average=len(features) * _SGD_EPOCHS // 2,
                random_state=self.seed,
            )
            svm.fit(features, is_positive[rows], sample_weight=weights[rows])
            solutions.append((svm.coef_[0], svm.intercept_[0]))
        return solutions

    @override
    def _build_svms(self, coefficients: FloatArray, bias: FloatArray) -> BinarySVMs:
        weights = coefficients @ self.nystroem.normalization_
        return BinarySVMs.from_solution(self.kernel, self.nystroem.components_, weights, bias)
