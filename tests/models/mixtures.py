"""Random Gaussian mixtures, and a SciPy reference for their likelihood."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm

from earsift.models.fisher.gmm import GaussianMixture


def make_random_mixture(rng, n_components=4, n_features=3):
    shape = (n_components, n_features)
    weights = rng.dirichlet(np.full(n_components, 5))
    return GaussianMixture(weights, rng.normal(0, 2, shape), rng.uniform(0.5, 2, shape))


def sample_mixture(mixture, n_samples, rng):
    components = rng.choice(len(mixture.weights), n_samples, p=mixture.weights)
    return rng.normal(mixture.means[components], np.sqrt(mixture.variances[components]))


def compute_log_likelihoods(mixture, samples):
    log_densities = norm.logpdf(samples[:, None], mixture.means, np.sqrt(mixture.variances)).sum(axis=2)
    return logsumexp(log_densities, b=mixture.weights, axis=1)
