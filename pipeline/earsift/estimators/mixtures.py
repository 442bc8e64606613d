"""Estimators built on diagonal Gaussian mixtures: a density, a Bayes classifier and Fisher vectors."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin, TransformerMixin
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from earsift.arrays import FloatArray, IntArray
from earsift.estimators.validation import (
    RandomState,
    check_choices,
    check_positive,
    check_recordings,
    draw_seed,
    encode_labels,
)
from earsift.models.calibration import softmax
from earsift.models.fisher import em, gmm
from earsift.models.fisher.bayes import Priors, compute_log_posteriors, compute_log_priors
from earsift.models.fisher.em import EMSettings
from earsift.models.fisher.vectors import FisherScores, MixtureParameter, Scaling


@dataclass(repr=False, eq=False)
class BaseMixtureEstimator(BaseEstimator):
    """The parameters and the fitting logic of the estimators that run EM."""

    n_components: int = 32
    _: KW_ONLY
    max_iter: int = EMSettings.passes
    tol: float = EMSettings.tolerance
    variance_floor: float = EMSettings.variance_floor
    max_samples: int | None = None
    random_state: RandomState = None

    def _fit_mixture(self, features: FloatArray) -> em.EMState:
        check_positive(self, "max_iter")
        check_positive(self, "tol", allow_zero=True)
        n_samples = len(features)
        if self.max_samples is not None:
            check_positive(self, "max_samples")
            n_samples = min(n_samples, self.max_samples)
        if not 1 <= self.n_components <= n_samples:
            raise ValueError(f"n_components must be from 1 to n_samples={n_samples}, got {self.n_components}")
        settings = EMSettings(self.max_iter, self.tol, self.variance_floor, n_samples)
        return em.fit_mixture(features, self.n_components, settings, draw_seed(self.random_state))

    def _fit_class_mixtures(
        self, recordings: list[FloatArray], labels: IntArray
    ) -> list[gmm.GaussianMixture]:
        check_consistent_length(recordings, labels)
        mixtures = []
        for label in np.unique(labels):
            features = np.concatenate([recordings[index] for index in np.flatnonzero(labels == label)])
            mixtures.append(self._fit_mixture(features).mixture)
        return mixtures


class DiagonalMixture(DensityMixin, BaseMixtureEstimator):
    """Gaussian mixture with diagonal covariances, fitted by EM from a k-means initialization.

    Parameters
    ----------
    n_components : int, default=32
        The number of components.
    max_iter : int, default=50
        The maximum number of EM iterations.
    tol : float, default=5e-3
        EM stops when the mean log-likelihood per frame improves by less than this.
    variance_floor : float, default=1e-3
        The minimum variance, as a fraction of each feature's overall variance.
    max_samples : int, optional
        The maximum number of frames to fit each mixture to, sampled at random. By default, all are used.
    random_state : int, RandomState or None, default=None
        The seed for sampling and for the k-means initialization.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        The component weights.
    means_ : ndarray of shape (n_components, n_features)
        The component means.
    covariances_ : ndarray of shape (n_components, n_features)
        The diagonals of the covariance matrices.
    converged_ : bool
        Whether EM stopped because of `tol`.
    n_iter_ : int
        The number of EM iterations.
    lower_bounds_ : ndarray of shape (n_iter_,)
        The mean log-likelihood per sample at the start of each iteration.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(2000, 1)) + np.tile([[5], [15]], (1000, 1))
    >>> np.sort(DiagonalMixture(2, random_state=0).fit(X).means_[:, 0]).round()
    array([ 5., 15.])
    """

    def fit(self, X: ArrayLike, y: object = None) -> DiagonalMixture:
        """Estimate the mixture's parameters.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : None
            Ignored.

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
        >>> DiagonalMixture(1).fit([[1.0], [3.0]]).means_
        array([[2.]])
        """
        state = self._fit_mixture(validate_data(self, X, dtype=[np.float64, np.float32]))
        self.weights_ = state.mixture.weights
        self.means_ = state.mixture.means
        self.covariances_ = state.mixture.variances
        self.converged_ = state.converged
        self.n_iter_ = len(state.log_likelihoods)
        self.lower_bounds_ = np.array(state.log_likelihoods)
        return self

    def score_samples(self, X: ArrayLike) -> FloatArray:
        """Compute the log-likelihood of each sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        ndarray of shape (n_samples,)
            The log densities.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> DiagonalMixture(1).fit([[-1.0], [1.0]]).score_samples([[0.0]]).round(2)
        array([-0.92])
        """
        check_is_fitted(self)
        mixture = gmm.GaussianMixture(self.weights_, self.means_, self.covariances_)
        return gmm.compute_log_densities(mixture, validate_data(self, X, dtype=np.float64, reset=False))

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Compute the mean log-likelihood per sample.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The samples.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean of `score_samples`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> X = [[-1.0], [1.0]]
        >>> round(DiagonalMixture(1).fit(X).score(X), 2)
        -1.42
        """
        return float(self.score_samples(X).mean())


@dataclass(repr=False, eq=False)
class BayesClassifier(ClassifierMixin, BaseMixtureEstimator):
    """Bayes' rule over one Gaussian mixture for each class (Moreno and Rifkin, equation 2).

    A sample is the feature matrix of one recording.

    Parameters
    ----------
    n_components : int, default=68
        The number of components for each class.
    max_iter : int, default=50
        The maximum number of EM iterations.
    tol : float, default=5e-3
        EM stops when the mean log-likelihood per frame improves by less than this.
    variance_floor : float, default=1e-3
        The minimum variance, as a fraction of each feature's overall variance.
    max_samples : int, optional
        The maximum number of frames to fit each mixture to, sampled at random. By default, all are used.
    random_state : int, RandomState or None, default=None
        The seed for sampling and for the k-means initialization.
    priors : {"balanced", "files"}, default="balanced"
        Whether the class priors are equal, or proportional to the number of recordings.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    mixtures_ : list of GaussianMixture
        The mixture of each class.
    class_log_prior_ : ndarray of shape (n_classes,)
        The log priors, up to a constant.

    Examples
    --------
    >>> from sklearn.pipeline import make_pipeline
    >>> from earsift.estimators import Cepstra
    >>> paths = ["crawl/speech0.mp3", "crawl/music1.mp3"]
    >>> pipeline = make_pipeline(Cepstra(), BayesClassifier(4, random_state=0))
    >>> pipeline.fit(paths, ["speech", "music"]).predict(paths).tolist()
    ['speech', 'music']
    """

    n_components: int = 68
    _: KW_ONLY
    priors: Priors = "balanced"

    def fit(self, X: Iterable[ArrayLike], y: ArrayLike) -> BayesClassifier:
        """Fit a mixture to the frames of each class.

        Parameters
        ----------
        X : iterable of array-like of shape (n_frames, n_features)
            One feature matrix for each recording, as `Cepstra` returns.
        y : array-like of shape (n_recordings,)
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
        >>> X, y = [[[0.0], [1.0]], [[8.0], [9.0]]], ["a", "b"]
        >>> len(BayesClassifier(1).fit(X, y).mixtures_)
        2
        """
        check_choices(self, priors=Priors)
        self.classes_, labels = encode_labels(y)
        self.mixtures_ = self._fit_class_mixtures(check_recordings(X), labels)
        self.class_log_prior_ = compute_log_priors(np.bincount(labels), self.priors)
        return self

    def predict_proba(self, X: Iterable[ArrayLike]) -> FloatArray:
        """Compute class posteriors from the mean log-likelihood per frame. They are not calibrated.

        Parameters
        ----------
        X : iterable of array-like of shape (n_frames, n_features)
            One feature matrix for each recording, as `Cepstra` returns.

        Returns
        -------
        ndarray of shape (n_recordings, n_classes)
            The probabilities, in the order of `classes_`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> X, y = [[[0.0], [1.0]], [[8.0], [9.0]]], ["a", "b"]
        >>> BayesClassifier(1).fit(X, y).predict_proba([[[4.5]]]).round(2)
        array([[0.5, 0.5]])
        """
        check_is_fitted(self)
        vectors = []
        for features in check_recordings(X, self.mixtures_[0].means.shape[1]):
            mean_log_likelihoods = [
                gmm.compute_log_densities(mixture, features).mean() for mixture in self.mixtures_
            ]
            vectors.append([*mean_log_likelihoods, len(features)])
        return softmax(compute_log_posteriors(np.array(vectors, np.float64), self.class_log_prior_))

    def predict(self, X: Iterable[ArrayLike]) -> np.ndarray:
        """Predict the most probable class of each recording.

        Parameters
        ----------
        X : iterable of array-like of shape (n_frames, n_features)
            One feature matrix for each recording, as `Cepstra` returns.

        Returns
        -------
        ndarray of shape (n_recordings,)
            The predicted labels.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> X, y = [[[0.0], [1.0]], [[8.0], [9.0]]], ["a", "b"]
        >>> BayesClassifier(1).fit(X, y).predict([[[7.0], [9.0]]]).tolist()
        ['b']
        """
        labels = self.predict_proba(X).argmax(axis=1)
        return self.classes_[labels]


@dataclass(repr=False, eq=False)
class FisherVectors(TransformerMixin, BaseMixtureEstimator):
    """Transform each recording's feature matrix into a Fisher vector (Moreno and Rifkin, section 2.2).

    Parameters
    ----------
    n_components : int, default=32
        The number of components for each class.
    max_iter : int, default=50
        The maximum number of EM iterations.
    tol : float, default=5e-3
        EM stops when the mean log-likelihood per frame improves by less than this.
    variance_floor : float, default=1e-3
        The minimum variance, as a fraction of each feature's overall variance.
    max_samples : int, optional
        The maximum number of frames to fit each mixture to, sampled at random. By default, all are used.
    random_state : int, RandomState or None, default=None
        The seed for sampling and for the k-means initialization.
    scores : sequence of {"priors", "means", "variances"}, default=("priors", "means", "variances")
        The parameters with respect to which the gradient is taken.
    scaling : {"raw", "per-frame", "normalised"}, default="normalised"
        "raw" sums the gradients over frames, and "per-frame" averages them. "normalised" whitens them,
        takes signed square roots, and scales the vector to unit length.

    Attributes
    ----------
    mixture_ : GaussianMixture
        The merged mixture of all classes.
    scores_ : FisherScores
        The mapping from a feature matrix to its Fisher vector.

    Examples
    --------
    >>> recordings = list(np.random.default_rng(0).normal(size=(6, 100, 5)))
    >>> FisherVectors(4, scores=["means"]).fit_transform(recordings, list("aaabbb")).shape
    (6, 40)
    """

    _: KW_ONLY
    scores: Sequence[MixtureParameter] = ("priors", "means", "variances")
    scaling: Scaling = "normalised"

    def fit(self, X: Iterable[ArrayLike], y: ArrayLike | None = None) -> FisherVectors:
        """Fit a mixture to each class, and merge the mixtures.

        Parameters
        ----------
        X : iterable of array-like of shape (n_frames, n_features)
            One feature matrix for each recording, as `Cepstra` returns.
        y : array-like of shape (n_recordings,), optional
            The class labels. By default, one mixture is fitted to all of `X`.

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
        >>> X, y = [[[0.0], [1.0]], [[8.0], [9.0]]], ["a", "b"]
        >>> FisherVectors(1).fit(X, y).mixture_.weights
        array([0.5, 0.5])
        """
        recordings = check_recordings(X)
        labels = np.zeros(len(recordings), int) if y is None else encode_labels(y)[1]
        self.mixture_ = gmm.merge_mixtures(self._fit_class_mixtures(recordings, labels))
        self.scores_ = FisherScores(self.mixture_, tuple(self.scores), self.scaling)
        return self

    def transform(self, X: Iterable[ArrayLike]) -> FloatArray:
        """Compute the Fisher vector of each recording.

        Parameters
        ----------
        X : iterable of array-like of shape (n_frames, n_features)
            One feature matrix for each recording, as `Cepstra` returns.

        Returns
        -------
        ndarray of shape (n_recordings, n_dimensions)
            The gradients in the order of `scores`, each ordered by component.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or `X` is invalid.

        Examples
        --------
        >>> X, y = [[[0.0], [1.0]], [[8.0], [9.0]]], ["a", "b"]
        >>> FisherVectors(1).fit(X, y).transform(X).shape
        (2, 6)
        """
        check_is_fitted(self)
        recordings = check_recordings(X, self.mixture_.means.shape[1])
        return np.array(
            [self.scores_.compute_vector(features) for features in recordings], recordings[0].dtype
        )
