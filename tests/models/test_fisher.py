"""Fisher vectors and their projection by PCA.

A passage is a bounded-length interval of frames that a model scores as one input.
"""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.decomposition import PCA

from earsift.audio.decode.recording import load_frame_blocks
from earsift.audio.features.cepstra import CepstraSettings
from earsift.models.fisher import pca
from earsift.models.fisher.vectors import FisherEncoder, FisherScores
from tests.models.mixtures import compute_log_likelihoods, make_random_mixture, sample_mixture

PARAMETER_FIELDS = {"priors": "weights", "means": "means", "variances": "variances"}
ALL_PARAMETERS = tuple(PARAMETER_FIELDS)


def compute_finite_differences(mixture, field, samples, step=1e-6):
    values = getattr(mixture, field)

    def compute_total(shift):
        shifted_mixture = replace(mixture, **{field: values + shift.reshape(values.shape)})
        return compute_log_likelihoods(shifted_mixture, samples).sum()

    differences = [compute_total(shift) - compute_total(-shift) for shift in step * np.eye(values.size)]
    return np.array(differences) / (2 * step)


@pytest.mark.parametrize("parameter", PARAMETER_FIELDS)
@pytest.mark.parametrize("seed", range(4))
def test_scores_match_finite_differences(parameter, seed):
    rng = np.random.default_rng(seed)
    mixture = make_random_mixture(rng)
    samples = rng.normal(0, 2, (600, 3))
    expected = compute_finite_differences(mixture, PARAMETER_FIELDS[parameter], samples)
    assert np.allclose(
        FisherScores(mixture, (parameter,), "raw").compute_vector(samples), expected, atol=1e-4
    )
    assert np.allclose(
        FisherScores(mixture, (parameter,), "per-frame").compute_vector(samples), expected / 600, atol=1e-6
    )


def test_whitened_scores_have_unit_variance():
    rng = np.random.default_rng(0)
    mixture = replace(make_random_mixture(rng, 2, 2), means=np.array([[-20.0, 0], [20, 0]]))
    scores = FisherScores(mixture, ALL_PARAMETERS, "raw")
    vectors = np.array([scores.compute_vector(sample[None]) for sample in sample_mixture(mixture, 4000, rng)])
    whitened = vectors * scores.whitening
    assert np.allclose(np.mean(whitened**2, axis=0), 1, atol=0.25)


def test_normalized_scores_are_unit_signed_roots():
    rng = np.random.default_rng(0)
    raw = FisherScores(make_random_mixture(rng), ALL_PARAMETERS, "raw")
    samples = rng.normal(size=(50, 3))
    roots = np.sign(raw.compute_vector(samples)) * np.sqrt(
        np.abs(raw.compute_vector(samples) * raw.whitening)
    )
    assert np.allclose(
        replace(raw, scaling="normalised").compute_vector(samples), roots / np.linalg.norm(roots)
    )


def fit_projection(vectors, n_components, shard_count=1, unit_length=False):
    subspace = pca.SubspaceIteration(vectors.shape[1], n_components, seed=0)
    for _ in range(pca.ITERATION_COUNT):
        first, *rest = (
            pca.compute_moments(shard, subspace.basis) for shard in np.array_split(vectors, shard_count)
        )
        subspace.update(sum(rest, first))
    return subspace.to_projection(unit_length=unit_length)


@pytest.mark.parametrize("shard_count", [1, 7])
def test_sharded_pca_matches_sklearn(shard_count):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(100, 100)))[0]
    vectors = (rng.normal(size=(400, 100)) * 0.7 ** np.arange(100) @ rotation + 0.3).astype(np.float32)
    actual = fit_projection(vectors, 5, shard_count).apply(vectors)
    expected = PCA(5).fit_transform(vectors)
    component_signs = np.sign((actual * expected).sum(axis=0))  # arbitrary in PCA
    rms_norm = np.sqrt((expected**2).sum(axis=1).mean())
    expected *= component_signs / rms_norm
    assert np.allclose(actual, expected, atol=0.02)


def test_projection_is_independent_of_batch(clips):
    passages = np.array_split(load_frame_blocks(clips["music"][0])[0], 70)
    mixture = make_random_mixture(np.random.default_rng(0), 4, 26).astype(np.float32)
    encoder = FisherEncoder(CepstraSettings(), FisherScores(mixture, ALL_PARAMETERS, "normalised"), 1000)
    encoder = replace(encoder, projection=fit_projection(encoder.encode(passages), 16, unit_length=True))
    batched = encoder.encode(passages)
    assert np.array_equal(batched, np.vstack([encoder.encode([passage]) for passage in passages]))
    assert np.allclose(np.linalg.norm(batched, axis=1), 1, atol=2e-3)
