"""Baseline Fisher-vector pipelines, written with librosa and scikit-learn and without earsift.

Usage: python librosa_pipeline.py classify DIRECTORY      prints the seconds taken, excluding start-up
       python librosa_pipeline.py train TABLE SETTINGS    SETTINGS is JSON; see `compare_training`
"""

import csv
import json
import math
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import av
import librosa
import numpy as np
import soundfile
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

SAMPLE_RATE = 16_000
PAPER_COMPONENT_COUNT = 204


def load_samples(path: Path) -> np.ndarray:
    """Decode with librosa, or with PyAV for AAC and WMA, for which librosa starts a slow subprocess."""
    try:
        with soundfile.SoundFile(path) as file:
            return librosa.load(file, sr=SAMPLE_RATE)[0]
    except soundfile.LibsndfileError:
        with av.open(str(path), "r") as container:
            channels = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])
            source_rate = container.streams.audio[0].rate
        return librosa.resample(channels.mean(axis=0), orig_sr=source_rate, target_sr=SAMPLE_RATE)


def extract_features(path: Path, delta_count: int = 1) -> np.ndarray:
    """Return mean-normalized MFCCs and their deltas, with shape (n_frames, n_features)."""
    mfcc = librosa.feature.mfcc(
        y=load_samples(path),
        sr=SAMPLE_RATE,
        n_mfcc=13,
        n_fft=512,
        win_length=408,
        hop_length=160,
        window="hamming",
        n_mels=40,
    )
    features = [mfcc - mfcc.mean(axis=1, keepdims=True)]
    for _ in range(delta_count):
        features.append(librosa.feature.delta(features[-1], width=5, mode="nearest"))
    return np.vstack(features).T.astype(np.float32)


def compute_fisher_vector(mixture: GaussianMixture, frames: np.ndarray) -> np.ndarray:
    """Return the power-normalized gradients with respect to the weights, means and variances."""
    posteriors = mixture.predict_proba(frames) / len(frames)
    counts = posteriors.sum(axis=0)[:, None]
    first_order = posteriors.T @ frames
    second_order = posteriors.T @ frames**2
    weights = mixture.weights_[:, None]
    means = mixture.means_
    variances = mixture.covariances_
    gradients = [
        counts - weights,
        (first_order - counts * means) / np.sqrt(variances),
        ((second_order - 2 * means * first_order + counts * means**2) / variances - counts) / 2**0.5,
    ]
    vector = (np.hstack(gradients) / np.sqrt(weights)).ravel()
    return np.sign(vector) * np.sqrt(np.abs(vector))


def time_encoding(directory: str) -> float:
    """Return the seconds needed to compute the Fisher vector of each file under `directory`."""
    paths = sorted(Path(directory).rglob("*.*"))
    mixture = GaussianMixture(
        PAPER_COMPONENT_COUNT, covariance_type="diag", max_iter=1, reg_covar=0.01, random_state=0
    )
    mixture.fit(np.vstack([extract_features(path) for path in paths[:20]]))
    start_time = time.perf_counter()
    for path in paths:
        compute_fisher_vector(mixture, extract_features(path))
    return time.perf_counter() - start_time


def fit_merged_mixture(frames_by_class: list[np.ndarray], settings: dict[str, Any]) -> GaussianMixture:
    """Fit one mixture per class, and merge them with equal weights."""
    rng = np.random.default_rng(0)
    mixtures = []
    for frames in frames_by_class:
        mixture = GaussianMixture(
            settings["components"],
            covariance_type="diag",
            max_iter=settings["max_iter"],
            tol=settings["tolerance"],
            reg_covar=0.01,
            random_state=0,
        )
        sample_indices = rng.permutation(len(frames))[: settings["max_frames"] or None]
        mixtures.append(mixture.fit(frames[sample_indices]))
    merged = mixtures[0]
    for name in ("weights_", "means_", "covariances_", "precisions_cholesky_"):
        setattr(merged, name, np.concatenate([getattr(mixture, name) for mixture in mixtures]))
    merged.weights_ /= len(mixtures)
    return merged


def train_classifier(table_path: str, settings: dict[str, Any]) -> None:
    """Train a calibrated SVM on Fisher vectors, with a grid search over grouped folds."""
    passages = []
    labels = []
    groups = []
    for row in csv.DictReader(Path(table_path).read_text().splitlines()):
        frames = extract_features(Path(row["path"]), settings["deltas"])
        for passage in np.array_split(frames, math.ceil(len(frames) / settings["passage_frames"])):
            passages.append(passage[:: settings["stride"]])
            labels.append(row["label"])
            groups.append(row["group"])
    frames_by_class = [
        np.vstack([passage for passage, label in zip(passages, labels, strict=True) if label == class_name])
        for class_name in sorted(set(labels))
    ]
    mixture = fit_merged_mixture(frames_by_class, settings)
    vectors = normalize([compute_fisher_vector(mixture, passage) for passage in passages]).astype(np.float32)
    pca = PCA(min(settings["dimensions"], len(vectors)), random_state=0)
    vectors = normalize(pca.fit_transform(vectors))
    folds = list(GroupKFold(settings["fold_count"]).split(vectors, labels, groups))
    grid = {"gamma": [0.5 / width for width in settings["kernel_widths"]], "C": settings["C"]}
    search = GridSearchCV(SVC(class_weight="balanced"), grid, cv=folds, refit=False).fit(vectors, labels)
    best_svm = SVC(class_weight="balanced", **search.best_params_)
    CalibratedClassifierCV(best_svm, cv=folds, ensemble=False).fit(vectors, labels)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case ["classify", input_directory]:
            print(time_encoding(input_directory))
        case ["train", label_table, settings_json]:
            train_classifier(label_table, json.loads(settings_json))
        case _:
            sys.exit(__doc__)
