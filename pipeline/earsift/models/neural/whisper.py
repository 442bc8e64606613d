"""Whisper's encoder (Radford et al., 2022) on stored frames, and an expert with a linear head on it.

PyTorch is imported only when the encoder runs.
"""

from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from earsift.arrays import FloatArray, Frames
from earsift.audio.features.frames import FRAME_SETTINGS, convert_levels_to_db
from earsift.errors import UsageError
from earsift.models.experts.mixture import Standardizer
from earsift.models.neural.convnet import STEP_FRAMES
from earsift.models.schema import make_key_metadata, register_schema

if TYPE_CHECKING:
    from torch import Tensor

WHISPER_MAX_DURATION_S = 30  # the length of the positional embedding table
_DYNAMIC_RANGE_DB = 80
_PEAK_DB = 10  # every passage is normalized to this peak, the level of loud speech in Whisper's input
_LENGTH_MULTIPLE = 32  # sequences are padded to a multiple of this number of positions


def require_neural(purpose: str, *modules: str) -> None:
    """Raise `UsageError`, naming `purpose`, unless all the optional `modules` are installed."""
    if not all(map(find_spec, modules)):
        raise UsageError(f"{purpose} needs {', '.join(modules)}; install the neural extra, earsift[neural]")


def compute_whisper_input(frames: Frames, band_count: int) -> FloatArray:
    """Interpolate `frames` to Whisper's mel bands and value range, with shape (band_count, n_frames)."""
    source_bands = np.arange(FRAME_SETTINGS.band_count)
    positions = (np.arange(band_count) + 1) * (FRAME_SETTINGS.band_count + 1) / (band_count + 1) - 1
    positions = np.clip(positions, 0, source_bands[-1])
    interpolation = np.maximum(0, 1 - np.abs(positions[:, None] - source_bands)).astype(np.float32)
    power_db = interpolation @ convert_levels_to_db(frames).T
    return (np.maximum(power_db - power_db.max(), -_DYNAMIC_RANGE_DB) + _PEAK_DB) / 40 + 1


@register_schema("Whisper", ["heads", "names", "weights"])
@dataclass(frozen=True, eq=False)
class WhisperEncoder:
    """The weights of Whisper's encoder, under the parameter names of its published checkpoints."""

    head_count: int = field(metadata=make_key_metadata("heads"))  # attention heads per layer
    names: tuple[str, ...]
    weights: tuple[FloatArray, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return WhisperEncoder, (self.head_count, self.names, self.weights)  # omits the cached tensors

    @cached_property
    def arrays(self) -> dict[str, FloatArray]:
        """The weights by name."""
        return dict(zip(self.names, self.weights, strict=True))

    @property
    def layer_count(self) -> int:
        """The number of transformer layers."""
        return sum(name.endswith("fc1.weight") for name in self.names)

    @cached_property
    def _tensors_by_dtype(self) -> dict[Any, dict[str, Tensor]]:
        return {}

    def compute_hidden_states(self, inputs: FloatArray, *, bfloat16: bool = False) -> FloatArray:
        """Return each layer's output for every second frame: (n_layers, n_positions, hidden_size)."""
        import torch
        from torch.nn import functional

        dtype = torch.bfloat16 if bfloat16 else torch.float32
        if dtype not in self._tensors_by_dtype:
            self._tensors_by_dtype[dtype] = {
                name: torch.tensor(array, dtype=dtype) for name, array in self.arrays.items()
            }
        tensors = self._tensors_by_dtype[dtype]

        def get_parameters(name: str) -> tuple[Tensor, Any]:
            return tensors[f"{name}.weight"], tensors.get(f"{name}.bias")

        def apply_linear(values: Tensor, name: str) -> Tensor:
            return functional.linear(values, *get_parameters(name))

        def apply_layer_norm(values: Tensor, name: str) -> Tensor:
            return functional.layer_norm(values, values.shape[2:], *get_parameters(name))

        def project_heads(values: Tensor, name: str) -> Tensor:
            return apply_linear(values, name).float().unflatten(2, (self.head_count, -1)).transpose(1, 2)

        with torch.inference_mode():
            hidden = torch.tensor(inputs, dtype=dtype)[None]
            hidden = functional.gelu(functional.conv1d(hidden, *get_parameters("conv1"), padding=1))
            hidden = functional.gelu(
                functional.conv1d(hidden, *get_parameters("conv2"), stride=2, padding=1)
            ).mT
            length = hidden.shape[1]
            hidden = hidden + tensors["embed_positions.weight"][:length]
            # PyTorch compiles a kernel for each new shape, so pad with positions that are never attended to.
            hidden = functional.pad(hidden, (0, 0, 0, -length % _LENGTH_MULTIPLE)).contiguous()

            layer_outputs = []
            for index in range(self.layer_count):
                layer = f"layers.{index}"
                normalized = apply_layer_norm(hidden, f"{layer}.self_attn_layer_norm")
                queries = project_heads(normalized, f"{layer}.self_attn.q_proj")
                keys = project_heads(normalized, f"{layer}.self_attn.k_proj")[:, :, :length]
                values = project_heads(normalized, f"{layer}.self_attn.v_proj")[:, :, :length]
                attended = functional.scaled_dot_product_attention(queries, keys, values)
                merged_heads = attended.transpose(1, 2).flatten(2).to(dtype)
                hidden = hidden + apply_linear(merged_heads, f"{layer}.self_attn.out_proj")

                normalized = apply_layer_norm(hidden, f"{layer}.final_layer_norm")
                expanded = functional.gelu(apply_linear(normalized, f"{layer}.fc1"))
                hidden = hidden + apply_linear(expanded, f"{layer}.fc2")
                layer_outputs.append(hidden[:, :length])
            return torch.cat(layer_outputs).float().numpy()

    def encode(self, passage: Frames, *, bfloat16: bool = False) -> tuple[FloatArray, FloatArray]:
        """Return a summary vector of `passage`, and distillation targets of shape (n_steps, hidden_size).

        The vector concatenates the mean and the standard deviation over time of every layer.
        """
        band_count = self.arrays["conv1.weight"].shape[1]
        states = self.compute_hidden_states(compute_whisper_input(passage, band_count), bfloat16=bfloat16)
        layer_mean = (states / states.std(axis=2, keepdims=True)).mean(axis=0)
        step_starts = np.arange(0, len(layer_mean), STEP_FRAMES // 2)
        step_lengths = np.diff(step_starts, append=len(layer_mean))
        step_targets = np.add.reduceat(layer_mean, step_starts) / step_lengths[:, None]
        return np.concatenate([states.mean(axis=1), states.std(axis=1)], axis=None), step_targets


@register_schema("LinearHead", ["standardiser", "weights", "bias"])
@dataclass(frozen=True, eq=False)
class LinearHead:
    """Logistic regression on standardized vectors."""

    standardizer: Standardizer = field(metadata=make_key_metadata("standardiser"))
    weights: FloatArray  # (n_features, n_labels)
    bias: FloatArray

    def decision_function(self, vectors: FloatArray) -> FloatArray:
        """Return a logit for each label."""
        return self.standardizer.apply(vectors) @ self.weights + self.bias


@register_schema("PretrainedExpert", ["encoder", "head"])
@dataclass(frozen=True, eq=False)
class PretrainedExpert:
    """A frozen Whisper encoder, and a head that was trained on its vectors."""

    encoder: WhisperEncoder
    head: LinearHead

    def score_passage(self, passage: Frames) -> FloatArray:
        """Return a logit for each label."""
        vector, _ = self.encoder.encode(passage)
        return self.head.decision_function(vector)
