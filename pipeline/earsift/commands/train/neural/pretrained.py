"""Loading a pretrained encoder, encoding passages with it, and fitting linear heads to its vectors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from earsift.arrays import FloatArray, Frames, IntArray
from earsift.errors import UsageError
from earsift.models.experts.mixture import Standardizer
from earsift.models.neural.whisper import LinearHead, WhisperEncoder
from earsift.storage.hub import download_model_files

SMALL_SAMPLE_PASSAGES = 1000  # a smaller sample is supplemented with augmented passages

_MODEL_FILES = ("config.json", "model.safetensors")
# Inverse regularization strengths, which are divided by the number of features.
_C = 10.0
_C_AUGMENTED = 300.0


def load_encoder(name: str) -> WhisperEncoder:
    """Load the encoder of the Whisper model `name`, which is a directory or a name on the model hub.

    Raise UsageError if there is no such model, and TransientError if the hub is unavailable.
    """
    from safetensors import SafetensorError

    try:
        if Path(name).is_dir():
            paths = [Path(name, file_name) for file_name in _MODEL_FILES]
        elif name.startswith(("/", ".", "~")):
            raise ValueError("no such directory")
        else:
            paths = download_model_files(name, _MODEL_FILES)
        return _read_encoder(*paths)
    except (UsageError, OSError, ValueError, KeyError, SafetensorError) as error:
        expected = f"a directory with {' and '.join(_MODEL_FILES)}, or a model on the hub"
        raise UsageError(f"pretrained = {name!r} must be {expected}: {error}") from None


def _read_encoder(config_path: Path, weights_path: Path) -> WhisperEncoder:
    from safetensors import safe_open

    config = json.loads(config_path.read_bytes())
    model_type = config.get("model_type")
    if model_type != "whisper":
        raise ValueError(f"its model_type is {model_type!r}, but only 'whisper' is supported")
    with safe_open(weights_path, "pt") as file:
        keys = [key for key in sorted(file.keys()) if key.removeprefix("model.").startswith("encoder.")]
        weights = tuple(file.get_tensor(key).half().numpy() for key in keys)  # Whisper was trained in float16
    names = tuple(key.partition("encoder.")[2] for key in keys)
    return WhisperEncoder(config["encoder_attention_heads"], names, weights)


def encode_passages(
    passages: Sequence[Frames], encoder: WhisperEncoder, *, bfloat16: bool
) -> tuple[FloatArray, FloatArray]:
    """Return one vector per passage, and the concatenated features of the time steps of all passages."""
    encodings = [encoder.encode(passage, bfloat16=bfloat16) for passage in passages]
    vectors, step_features = zip(*encodings, strict=True)
    return np.stack(vectors), np.concatenate(step_features, dtype=np.float16)


def fit_linear_head(
    vectors: FloatArray, labels: IntArray, sample_weights: FloatArray, *, is_augmented: bool
) -> LinearHead:
    """Fit a logistic regression to standardized `vectors`. Augmented data is regularized less."""
    standardizer = Standardizer.fit(vectors)
    alpha = vectors.shape[1] / (_C_AUGMENTED if is_augmented else _C)
    regression = LogisticRegression(alpha=alpha, max_iter=300, tol=1e-3)
    regression.fit(standardizer.apply(vectors), labels, sample_weights)
    matrix = regression.coef_.T.astype(np.float32)
    bias = regression.intercept_.astype(np.float32)
    if len(bias) == 1:  # with two labels, scikit-learn has one score, of the second against the first
        matrix = np.hstack([-matrix, matrix]) / 2
        bias = np.r_[-bias, bias] / 2
    return LinearHead(standardizer, matrix, bias)


@dataclass(frozen=True, eq=False)
class Teacher:
    """Distillation targets: the outputs of a pretrained expert for the unaugmented passages of a sample."""

    probabilities: FloatArray  # (n_passages, n_labels)
    features: FloatArray  # (n_steps of all passages, n_features)
