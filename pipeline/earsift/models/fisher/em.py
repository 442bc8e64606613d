"""EM for diagonal Gaussian mixtures. The M step needs only statistics, so the frames can be distributed."""

import warnings
from dataclasses import dataclass, field

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from earsift.arrays import FloatArray, IntArray
from earsift.models.fisher.gmm import GaussianMixture, SufficientStatistics, compute_statistics
from earsift.models.schema import make_key_metadata, register_schema
from earsift.settings import require_setting

INIT_FRAMES_PER_COMPONENT = 100  # sampled for the k-means initialization
_MIN_COMPONENT_FRAMES = 2.0  # a component with fewer frames has no variance, and counts as empty
_MIN_VARIANCE = 1e-4  # for a constant feature
_SPLIT_OFFSET = 0.2  # the displacement of each half of a split component, in standard deviations


@dataclass(frozen=True)
class EMSettings:
    """The stopping criteria and data limit of EM. The field names are `--set em.NAME` keys."""

    passes: int = 50  # the maximum number of iterations
    tolerance: float = 5e-3  # stop when the mean log-likelihood per frame improves by less than this
    variance_floor: float = 1e-3  # as a fraction of each feature's variance over all frames
    frames: int = 0  # the maximum frame count per mixture, sampled evenly over recordings; 0 is no limit

    def __post_init__(self) -> None:
        require_setting(self.passes >= 1, "passes must be at least 1")
        require_setting(self.tolerance >= 0 and self.frames >= 0, "tolerance and frames must be 0 or more")
        require_setting(0 <= self.variance_floor < 1, "variance_floor must be from 0 to below 1")


@register_schema("Trained", ["mixture", "log_likelihoods", "converged", "reseeded", "frames"])
@dataclass(frozen=True, eq=False)
class EMState:
    """A mixture and the progress of its training."""

    mixture: GaussianMixture
    log_likelihoods: tuple[float, ...] = ()  # the mean per frame at the start of each iteration
    converged: bool = False
    # The number of times that an empty component was reinitialized by splitting another.
    reseeded_count: int = field(default=0, metadata=make_key_metadata("reseeded"))
    frame_count: int = field(default=0, metadata=make_key_metadata("frames"))

    def is_finished(self, settings: EMSettings) -> bool:
        """Return whether EM has converged or reached `settings.passes` iterations."""
        return self.converged or len(self.log_likelihoods) >= settings.passes


def run_kmeans(
    samples: FloatArray, n_clusters: int, seed: int, *, n_init: int = 1, max_iter: int = 10
) -> IntArray:
    """Return the cluster index of each of the `samples`. With few distinct samples, clusters stay empty."""
    # With several threads the summation order varies, so the result would not be reproducible.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(n_clusters, n_init=n_init, max_iter=max_iter, random_state=seed).fit_predict(samples)


def initialize_state(features: FloatArray, n_components: int, settings: EMSettings, seed: int) -> EMState:
    """Initialize a mixture by k-means on `features` of shape (n_frames, n_features)."""
    features = np.ascontiguousarray(features, np.float64)
    standardized = ((features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9)).astype(np.float32)
    clusters = run_kmeans(standardized, n_components, seed)
    sums = np.zeros((n_components, 2 * features.shape[1] + 1))
    np.add.at(sums, clusters, np.c_[features, features**2, np.ones(len(features))])
    # The M step reseeds the components whose clusters are empty.
    mixture, _ = estimate_parameters(
        SufficientStatistics.from_sums(len(features), sums, 0.0), settings.variance_floor
    )
    return EMState(mixture)


def estimate_parameters(stats: SufficientStatistics, variance_floor: float) -> tuple[GaussianMixture, int]:
    """Run the M step. Return the mixture and the number of empty components that were reseeded."""
    counts = np.maximum(stats.counts, 1e-10)
    means = stats.first_order / counts[:, None]
    global_means = stats.first_order.sum(axis=0) / stats.frame_count
    global_variances = stats.second_order.sum(axis=0) / stats.frame_count - global_means**2
    min_variances = np.maximum(variance_floor * global_variances, _MIN_VARIANCE)
    variances = np.maximum(stats.second_order / counts[:, None] - means**2, min_variances)

    empty_components = np.flatnonzero(counts < min(_MIN_COMPONENT_FRAMES, counts.max()))
    counts[empty_components] = 0
    for component in empty_components:
        # Split the component with the largest total variance along its highest-variance feature.
        relative_variances = variances / np.maximum(global_variances, min_variances)
        source = np.argmax(counts * relative_variances.sum(axis=1))
        is_split_feature = relative_variances[source] == relative_variances[source].max()
        offset = np.where(is_split_feature, _SPLIT_OFFSET * np.sqrt(variances[source]), 0)
        counts[[component, source]] = counts[source] / 2
        means[[component, source]] = means[source] + [offset, -offset]
        variances[component] = variances[source]
    return GaussianMixture(counts / counts.sum(), means, variances), len(empty_components)


def update_state(state: EMState, stats: SufficientStatistics, settings: EMSettings) -> EMState:
    """Complete the EM iteration whose E step computed `stats` under `state.mixture`."""
    mixture, reseeded_count = estimate_parameters(stats, settings.variance_floor)
    history = (*state.log_likelihoods, stats.log_likelihood / stats.frame_count)
    has_plateaued = len(history) > 1 and abs(history[-1] - history[-2]) < settings.tolerance
    converged = not reseeded_count and has_plateaued
    return EMState(mixture, history, converged, state.reseeded_count + reseeded_count, stats.frame_count)


def fit_mixture(features: FloatArray, n_components: int, settings: EMSettings, seed: int = 0) -> EMState:
    """Run EM to completion on in-memory `features` of shape (n_frames, n_features)."""
    rng = np.random.default_rng(seed)
    if 0 < settings.frames < len(features):
        features = features[rng.permutation(len(features))[: settings.frames]]
    init_features = features[rng.permutation(len(features))[: INIT_FRAMES_PER_COMPONENT * n_components]]
    state = initialize_state(init_features, n_components, settings, seed)
    features = np.asfortranarray(features)
    while not state.is_finished(settings):
        state = update_state(state, compute_statistics(state.mixture, features), settings)
    return state
