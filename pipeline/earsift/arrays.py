"""Array type aliases, and L2 normalization."""

import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]
type Audio = str | os.PathLike[str] | bytes | ArrayLike  # a path, the contents of a file, or samples
type Frames = NDArray[np.uint8]  # quantized log-mel levels of shape (n_frames, n_bands)


def normalize_l2(vectors: FloatArray) -> FloatArray:
    """Scale `vectors` to unit length along the last axis. Zero vectors stay zero."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.maximum(norms, np.float32(1e-12))
