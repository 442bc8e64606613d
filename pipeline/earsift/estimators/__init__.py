"""`earsift.models.fisher` and `earsift.models.experts` as scikit-learn estimators, for in-memory data."""

from earsift.estimators.classifiers import KernelSVM, MixtureOfExperts
from earsift.estimators.features import Cepstra, frames_of, windows_of
from earsift.estimators.mixtures import BayesClassifier, DiagonalMixture, FisherVectors

__all__ = [
    "BayesClassifier",
    "Cepstra",
    "DiagonalMixture",
    "FisherVectors",
    "KernelSVM",
    "MixtureOfExperts",
    "frames_of",
    "windows_of",
]
