"""PCA by subspace iteration, from sums that are additive over shards.

The covariance matrix of Fisher vectors would take hundreds of megabytes. Its product with a thin basis
takes a few, and a few such products find the leading components (Halko, Martinsson and Tropp, 2011).
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from earsift.arrays import FloatArray, IntArray
from earsift.models.schema import make_key_metadata, register_schema

ITERATION_COUNT = 3
_OVERSAMPLING = 16  # additional basis vectors, which make the last requested components converge
_MAX_EXACT_NORM = 2**12  # float32 represents every integer up to the square of this


@dataclass(frozen=True, eq=False)
class Moments:
    """Sums over vectors x, for one basis B."""

    count: int
    vector_sum: FloatArray  # Σ x: (n_dimensions,)
    product_sum: FloatArray  # Σ x xᵀ B: (n_dimensions, n_basis_vectors)

    def __add__(self, other: Moments) -> Moments:
        return Moments(
            self.count + other.count,
            self.vector_sum + other.vector_sum,
            self.product_sum + other.product_sum,
        )


def compute_moments(vectors: FloatArray, basis: FloatArray) -> Moments:
    """Return the `Moments` of the rows of `vectors` for `basis`."""
    return Moments(len(vectors), vectors.sum(axis=0, dtype=np.float64), vectors.T @ (vectors @ basis))


@register_schema("Projection", ["components", "steps", "centre", "unit_length"])
@dataclass(frozen=True, eq=False)
class Projection:
    """A quantized projection onto principal components.

    Both operands of the product are rounded to integer vectors of norm at most 2¹², so by the
    Cauchy-Schwarz inequality every partial sum is exact in float32. The product then runs at full BLAS
    speed, its result does not depend on the batch, and the components take one byte per value.
    """

    components: IntArray  # int8: (n_dimensions, n_components)
    scales: FloatArray = field(metadata=make_key_metadata("steps"))  # each component's quantization step
    projected_mean: FloatArray = field(metadata=make_key_metadata("centre"))  # (n_components,)
    unit_length: bool  # whether projected vectors are L2-normalized

    @cached_property
    def _float_components(self) -> FloatArray:
        return self.components.astype(np.float32)

    def apply(self, vectors: FloatArray) -> FloatArray:
        """Project `vectors` to shape (n_samples, n_components), as float32 rounded to float16 precision."""
        row_scales = np.maximum(_compute_norms(vectors), 1e-20) / _compute_max_norm(vectors.shape[1])
        quantized = np.rint(vectors * (1 / row_scales))
        projected = (quantized @ self._float_components) * row_scales * self.scales - self.projected_mean
        if self.unit_length:
            projected /= np.maximum(_compute_norms(projected), 1e-20)
        float16_max = np.finfo(np.float16).max
        return projected.clip(-float16_max, float16_max).astype(np.float16).astype(np.float32)


def _compute_norms(vectors: FloatArray) -> FloatArray:
    return np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))


def _compute_max_norm(n_dimensions: int) -> float:
    """Return the largest norm that stays below `_MAX_EXACT_NORM` when every element is rounded."""
    return _MAX_EXACT_NORM - 1 - 0.5 * n_dimensions**0.5


def _compute_orthonormal_basis(columns: FloatArray) -> FloatArray:
    """Return Q of the QR decomposition, in float32. NumPy's works in float64, and is four times slower."""
    from scipy.linalg import qr  # slow to import, and inference does not need it

    return qr(np.asfortranarray(columns, np.float32), overwrite_a=True, mode="economic")[0]


class SubspaceIteration:
    """Estimates principal components. Call `update` with the moments for `basis`, `ITERATION_COUNT` times."""

    def __init__(self, n_dimensions: int, n_components: int, seed: int) -> None:
        self.n_components = n_components
        basis_shape = (n_dimensions, min(n_dimensions, n_components + _OVERSAMPLING))
        self.basis = _compute_orthonormal_basis(np.random.default_rng(seed).standard_normal(basis_shape))

    def update(self, sums: Moments) -> None:
        """Run one iteration, given the `sums` for the current `basis`."""
        self.mean = sums.vector_sum / sums.count
        covariance_product = sums.product_sum / sums.count - np.outer(self.mean, self.mean @ self.basis)
        variances, rotation = np.linalg.eigh(self.basis.T @ covariance_product)
        order = np.argsort(-variances)
        rank = max(1, min(self.n_components, sums.count - 1))
        self.variances = variances[order][:rank]
        self.basis = _compute_orthonormal_basis(covariance_product @ rotation[:, order])

    def to_projection(self, *, unit_length: bool) -> Projection:
        """Quantize the current estimate of the components."""
        components = self.basis[:, : len(self.variances)]
        scales = np.maximum(np.abs(components).max(axis=0) / 127, 1 / _compute_max_norm(len(components)))
        quantized = np.rint(components / scales).astype(np.int8)
        scales /= np.sqrt(max(self.variances.sum(), 1e-20))  # projected vectors have a mean squared norm of 1
        projected_mean = (self.mean @ quantized * scales).astype(np.float32)
        return Projection(quantized, scales.astype(np.float32), projected_mean, unit_length)
