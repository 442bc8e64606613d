"""Classifiers of fixed-length vectors: kernel SVMs and the mixture of experts."""

import logging
import zlib
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from earsift.arrays import FloatArray
from earsift.estimators.validation import (
    RandomState,
    check_choices,
    check_positive,
    draw_seed,
    encode_labels,
)
from earsift.models.calibration import compute_balanced_weights
from earsift.models.experts.fitting import (
    ExpertsHyperparameters,
    LabeledWindows,
    Partitioning,
    Weighting,
    fit_experts,
)
from earsift.models.experts.mixture import CombinationRule
from earsift.models.fisher.svm import (
    KernelKind,
    MulticlassScheme,
    build_code_matrix,
    compute_class_scores,
    select_by_vote_or_chance,
)
from earsift.models.fisher.svm_fitting import CONVERGENCE_WARNING, ExactSolver, SVMProblem, make_scaled_kernel

log = logging.getLogger(__name__)


@dataclass(repr=False, eq=False)
class KernelSVM(ClassifierMixin, BaseEstimator):
    """Multiclass SVM on a precomputed kernel matrix (Moreno and Rifkin, section 4.2).

    For probabilities, wrap it in `sklearn.calibration.CalibratedClassifierCV`.

    Parameters
    ----------
    kernel : {"gaussian", "polynomial"}, default="gaussian"
        The kernel function.
    width : float, default=0.5
        The kernel width, relative to the typical squared distance (or squared norm) of the samples.
    C : float, default=4.0
        The inverse of the regularization strength.
    degree : int, default=2
        The degree of the polynomial kernel.
    scheme : {"one-vs-one", "one-vs-all", "hybrid"}, default="one-vs-one"
        How binary SVMs are combined.
    voting : bool, default=False
        Whether `predict` uses the paper's voting rule rather than the largest score.
    balance : bool, default=True
        Whether every class gets the same total sample weight.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    svms_ : BinarySVMs
        The kernel, support vectors and coefficients of the binary SVMs.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> KernelSVM(scheme="hybrid").fit(X, y).score(X, y) > 0.9
    True
    """

    kernel: KernelKind = "gaussian"
    _: KW_ONLY
    width: float = 0.5
    C: float = 4.0
    degree: int = 2
    scheme: MulticlassScheme = "one-vs-one"
    voting: bool = False
    balance: bool = True

    def fit(self, X: ArrayLike, y: ArrayLike) -> KernelSVM:
        """Fit the SVMs.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter or the training data is invalid.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [8.0], [9.0]], ["a", "a", "b", "b"]
        >>> KernelSVM().fit(X, y).classes_.tolist()
        ['a', 'b']
        """
        check_choices(self, kernel=KernelKind, scheme=MulticlassScheme)
        check_positive(self, "width", "C", "degree")
        vectors, targets = validate_data(self, X, y, dtype=np.float64)
        self.classes_, labels = encode_labels(targets)
        sample_weights = compute_balanced_weights(labels) if self.balance else np.ones(len(labels))
        solver = ExactSolver(vectors, make_scaled_kernel(vectors, self.kernel, self.width, self.degree))
        problem = SVMProblem(build_code_matrix(self.scheme, len(self.classes_))[:, labels], sample_weights)
        self.svms_ = solver.fit(problem, self.C)
        if not solver.converged:
            log.warning(CONVERGENCE_WARNING)
        return self

    def decision_function(self, X: ArrayLike) -> FloatArray:
        """Compute a score for each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples,)
            With two classes, one score per sample, which is positive for `classes_[1]`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [8.0], [9.0]], ["a", "a", "b", "b"]
        >>> (KernelSVM().fit(X, y).decision_function(X) > 0).tolist()
        [False, False, True, True]
        """
        vectors = self._check_input(X)
        scores = compute_class_scores(self.svms_.decision_function(vectors), self.scheme, len(self.classes_))
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict class labels. With `voting`, ties are broken at random, seeded by a hash of the sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted labels.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [8.0], [9.0]], ["a", "a", "b", "b"]
        >>> KernelSVM().fit(X, y).predict([[7.5]]).tolist()
        ['b']
        """
        vectors = self._check_input(X)
        decisions = self.svms_.decision_function(vectors)
        class_count = len(self.classes_)
        if not self.voting:
            return self.classes_[compute_class_scores(decisions, self.scheme, class_count).argmax(axis=1)]
        labels = [
            select_by_vote_or_chance(sample_decisions, self.scheme, class_count, zlib.crc32(vector.tobytes()))
            for sample_decisions, vector in zip(decisions, vectors, strict=True)
        ]
        return self.classes_[labels]

    def _check_input(self, X: ArrayLike) -> FloatArray:
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False)


@dataclass(repr=False, eq=False)
class MixtureOfExperts(ClassifierMixin, BaseEstimator):
    """MLPs that are trained on subsets of the samples, and combined (Harb, Chen and Auloge).

    A sample is one window of features, as `windows_of` returns.

    Parameters
    ----------
    n_experts : int or "auto", default=3
        The number of experts. "auto" selects the largest n, up to 8, for which an expert trained on 1 / n
        of the samples is within 0.01 of the best balanced validation accuracy.
    partition : {"sequential", "kmeans"}, default="sequential"
        How the samples are divided among the experts.
    combination : {"sum", "product", "vote"}, default="sum"
        The rule that combines the experts' posteriors.
    weighting : {"equal", "gate", "novelty", "error"}, default="equal"
        How the experts are weighted.
    hidden_layer_size : int, default=128
        The number of hidden units of each expert.
    max_iter : int, default=15
        The number of training epochs.
    alpha : float, default=0.01
        The L2 regularization strength.
    max_samples : int, default=20000
        The maximum number of samples for each expert.
    balance : bool, default=True
        Whether to predict with equal class priors.
    random_state : int, RandomState or None, default=None
        The seed for partitioning, initialization and shuffling.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    mixture_ : ExpertMixture
        The experts and their weights.
    n_iter_ : int
        The number of epochs that each expert was trained for.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> MixtureOfExperts(2, max_iter=30, random_state=0).fit(X, y).score(X, y) > 0.9
    True
    """

    n_experts: int | Literal["auto"] = ExpertsHyperparameters.experts
    _: KW_ONLY
    partition: Partitioning = ExpertsHyperparameters.partition
    combination: CombinationRule = ExpertsHyperparameters.combination
    weighting: Weighting = ExpertsHyperparameters.weighting
    hidden_layer_size: int = ExpertsHyperparameters.units
    max_iter: int = ExpertsHyperparameters.epochs
    alpha: float = ExpertsHyperparameters.penalty
    max_samples: int = ExpertsHyperparameters.windows_per_expert
    balance: bool = ExpertsHyperparameters.balance
    random_state: RandomState = None

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> MixtureOfExperts:
        """Fit the experts and their weights.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : array-like of shape (n_samples,)
            The class labels.
        groups : array-like of shape (n_samples,), optional
            Groups that the validation split for `weighting="error"` or `n_experts="auto"` keeps intact.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        ValueError
            If a parameter or the training data is invalid.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [8.0], [9.0]], ["a", "a", "b", "b"]
        >>> len(MixtureOfExperts(2).fit(X, y).mixture_.members)
        2
        """
        features, targets = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_consistent_length(features, groups)
        check_choices(self, partition=Partitioning, combination=CombinationRule, weighting=Weighting)
        check_positive(self, "hidden_layer_size", "max_iter", "max_samples")
        check_positive(self, "alpha", allow_zero=True)
        if self.n_experts != "auto":
            check_positive(self, "n_experts")
        self.classes_, labels = encode_labels(targets)
        settings = ExpertsHyperparameters(
            experts=self.n_experts,
            partition=self.partition,
            combination=self.combination,
            weighting=self.weighting,
            units=self.hidden_layer_size,
            epochs=self.max_iter,
            penalty=self.alpha,
            windows_per_expert=self.max_samples,
            balance=self.balance,
        )
        sample_groups = np.arange(len(labels)) if groups is None else np.asarray(groups)
        windows = LabeledWindows(features, labels, sample_groups, len(self.classes_))
        self.mixture_ = fit_experts(windows, settings, draw_seed(self.random_state))
        self.n_iter_ = self.max_iter
        return self

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Compute the combined class posteriors.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [8.0], [9.0]], ["a", "a", "b", "b"]
        >>> MixtureOfExperts(1).fit(X, y).predict_proba(X).shape
        (4, 2)
        """
        check_is_fitted(self)
        return self.mixture_.predict_proba(validate_data(self, X, dtype=np.float64, reset=False))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted labels.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> X, y = [[0.0], [1.0], [8.0], [9.0]], ["a", "a", "b", "b"]
        >>> MixtureOfExperts(1, max_iter=30, random_state=0).fit(X, y).predict([[9.0]]).tolist()
        ['b']
        """
        labels = self.predict_proba(X).argmax(axis=1)
        return self.classes_[labels]
