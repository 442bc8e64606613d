"""Gaussian mixture densities, sufficient statistics and EM, compared with SciPy and scikit-learn."""

import numpy as np
import pytest
import sklearn.mixture

from earsift.models.fisher import em, gmm
from earsift.models.fisher.em import EMSettings, EMState
from earsift.models.fisher.gmm import GaussianMixture
from tests.models.mixtures import compute_log_likelihoods, make_random_mixture, sample_mixture

SEEDS = range(5)


def make_dataset(seed, n_samples=1500):
    rng = np.random.default_rng(seed)
    mixture = make_random_mixture(rng)
    return mixture, sample_mixture(mixture, n_samples, rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_log_densities_match_equation_1(seed):
    mixture, samples = make_dataset(seed)
    samples[0] = 1000  # an outlier whose density underflows outside the log domain
    assert np.allclose(gmm.compute_log_densities(mixture, samples), compute_log_likelihoods(mixture, samples))


def test_merged_density_is_mean_of_densities():
    first, samples = make_dataset(0)
    second, _ = make_dataset(1)
    log_sum = np.logaddexp(compute_log_likelihoods(first, samples), compute_log_likelihoods(second, samples))
    actual = compute_log_likelihoods(gmm.merge_mixtures([first, second]), samples)
    assert np.allclose(actual, log_sum - np.log(2))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-3)])
@pytest.mark.parametrize("seed", SEEDS)
def test_em_matches_sklearn(seed, dtype, tolerance):
    true_mixture, samples = make_dataset(seed)
    initial = GaussianMixture(np.full(4, 0.25), true_mixture.means + 1, np.full((4, 3), 4.0))
    initial_parameters = {
        "weights_init": initial.weights,
        "means_init": initial.means,
        "precisions_init": 1 / initial.variances,
    }
    reference = sklearn.mixture.GaussianMixture(
        4, covariance_type="diag", tol=0, reg_covar=0, max_iter=8, **initial_parameters
    ).fit(samples)
    actual = EMState(initial)
    for _ in range(8):
        actual = em.update_state(
            actual, gmm.compute_statistics(actual.mixture, samples.astype(dtype)), EMSettings()
        )
    assert np.allclose(actual.mixture.weights, reference.weights_, atol=tolerance)
    assert np.allclose(actual.mixture.means, reference.means_, atol=tolerance)
    assert np.allclose(actual.mixture.variances, reference.covariances_, atol=tolerance)
    assert actual.log_likelihoods[-1] == pytest.approx(reference.lower_bound_, abs=tolerance)


@pytest.mark.parametrize("seed", SEEDS)
def test_statistics_are_additive(seed):
    mixture, samples = make_dataset(seed)
    split_indices = np.sort(np.random.default_rng(seed).integers(len(samples), size=6))
    first, *rest = (
        gmm.compute_statistics(mixture, partition) for partition in np.split(samples, [0, *split_indices])
    )
    total = sum(rest, first)
    for name, expected in vars(gmm.compute_statistics(mixture, samples)).items():
        assert np.allclose(getattr(total, name), expected)


@pytest.mark.parametrize("n_frames", [0, 1, 31, 512, 513, 1500])
@pytest.mark.parametrize(("n_components", "n_features"), [(1, 1), (4, 2), (7, 13), (68, 26)])
def test_float32_statistics_match_float64(n_frames, n_components, n_features):
    rng = np.random.default_rng(n_frames)
    mixture = make_random_mixture(rng, n_components, n_features)
    samples = sample_mixture(mixture, n_frames, rng).astype(np.float32)
    actual = gmm.compute_statistics(mixture, samples)
    for name, expected in vars(gmm.compute_statistics(mixture, samples.astype(np.float64))).items():
        np.testing.assert_allclose(getattr(actual, name), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_log_likelihood_is_monotonic(seed):
    state = em.fit_mixture(make_dataset(seed)[1], 6, EMSettings(passes=25, tolerance=0), seed)
    gains = np.diff(state.log_likelihoods)
    assert (len(gains), state.converged) == (24, False)
    assert gains.min() > -1e-10
    assert gains.sum() > 0


def test_em_stops_at_tolerance():
    state = em.fit_mixture(make_dataset(0)[1], 6, EMSettings(passes=500, tolerance=1e-3))
    *earlier_gains, last_gain = np.diff(state.log_likelihoods)
    assert state.converged
    assert last_gain < 1e-3 <= min(earlier_gains)


def test_variance_floor():
    samples = np.vstack([make_dataset(0)[1], np.full((300, 3), 30.0)])
    mixture = em.fit_mixture(samples, 3, EMSettings(variance_floor=0.002)).mixture
    assert np.allclose(mixture.variances[mixture.means[:, 0].argmax()], 0.002 * samples.var(axis=0))


def test_constant_features_give_finite_densities():
    samples = np.zeros((200, 3), np.float32)
    assert np.isfinite(
        gmm.compute_log_densities(em.fit_mixture(samples, 4, EMSettings()).mixture, samples + 1)
    ).all()


def test_empty_component_is_reseeded():
    samples = np.random.default_rng(0).normal(np.repeat([[-5.0], [5.0], [40.0]], 500, axis=0))
    state = EMState(GaussianMixture(np.full(3, 1 / 3), np.array([[0.0], [40.0], [1e4]]), np.ones((3, 1))))
    for _ in range(150):
        state = em.update_state(state, gmm.compute_statistics(state.mixture, samples), EMSettings())
    assert state.reseeded_count == 1
    assert np.allclose(np.sort(state.mixture.means[:, 0]), [-5, 5, 40], atol=0.2)
