"""Validation of parameters and input data, following scikit-learn's conventions."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from earsift.arrays import FloatArray, IntArray

RandomState = int | np.random.RandomState | None


def check_choices(estimator: Any, **literal_types: Any) -> None:
    """Raise `ValueError` unless each named parameter of `estimator` is a value of its `Literal` type."""
    for name, literal_type in literal_types.items():
        value = getattr(estimator, name)
        if value not in get_args(literal_type):
            raise ValueError(f"{name} must be one of {get_args(literal_type)}, got {value!r}")


def check_positive(estimator: Any, *names: str, allow_zero: bool = False) -> None:
    """Raise `ValueError` unless the parameters `names` of `estimator` are finite and positive."""
    for name in names:
        value = getattr(estimator, name)
        is_valid = isinstance(value, Real) and 0 <= float(value) < np.inf and (allow_zero or value != 0)
        if not is_valid:
            raise ValueError(f"{name} must be {'non-negative' if allow_zero else 'positive'}, got {value!r}")


def draw_seed(random_state: RandomState) -> int:
    """Draw an integer seed from `random_state`."""
    return int(check_random_state(random_state).randint(2**31))


def encode_labels(y: ArrayLike) -> tuple[np.ndarray, IntArray]:
    """Return the sorted classes of `y`, and each sample's index into them."""
    check_classification_targets(y)
    classes, label_indices = np.unique(column_or_1d(y), return_inverse=True)
    if len(classes) < 2:
        raise ValueError("y has only one class")
    return classes, label_indices


def check_recordings(X: Iterable[ArrayLike], n_features: int | None = None) -> list[FloatArray]:
    """Return `X` as a list of matrices of shape (n_frames, n_features), one for each recording."""
    recordings = []
    for index, item in enumerate(X):
        if np.ndim(item) != 2:
            raise ValueError(
                f"X[{index}] has {np.ndim(item)} dimensions; X must contain a matrix of shape "
                "(n_frames, n_features) for each recording, as Cepstra returns"
            )
        recording = check_array(item, dtype=[np.float64, np.float32])
        n_features = n_features or recording.shape[1]
        if recording.shape[1] != n_features:
            raise ValueError(f"X[{index}] has {recording.shape[1]} features, expected {n_features}")
        recordings.append(recording)
    if not recordings:
        raise ValueError("X contains no recordings")
    return recordings
