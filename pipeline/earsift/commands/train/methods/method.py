"""The interface of a training method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from earsift.arrays import FloatArray, IntArray
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.models.base import Encoder, Head
from earsift.models.model import Model


@dataclass(frozen=True, eq=False)
class FitResult:
    """The trained components of a model, and their cross-validated predictions."""

    encoder: Encoder  # maps a passage to a vector
    head: Head  # maps that vector to class probabilities
    held_out_probabilities: FloatArray  # (n_examples, n_labels); NaN for an example that was not validated
    card: dict[str, Any] = field(default_factory=dict)  # the method's JSON entries in the model card
    extras: tuple[str, ...] = ()  # names of the head's outputs other than labels, such as background music
    held_out_labels: IntArray | None = None  # None if the prediction is the most probable label


class Method[S]:
    """A training method with settings of type S. An entry in `train.METHODS` makes it a `--method`."""

    defaults: S  # a frozen dataclass
    presets: ClassVar[Mapping[str, Any]] = {}
    relative_cost: float  # approximate CPU time of `fit`, divided by that of decoding its audio
    extension_setting_names: tuple[str, ...] = ()  # the fields of `defaults` that `extend` reads
    extension_defaults: Any = None  # set if `extend` has a settings class of its own
    supports_new_labels = False  # whether `extend` accepts labels that the model does not have

    def check_settings(self, settings: S) -> None:
        """Raise UsageError if `fit` would fail with `settings`. This runs before any audio is decoded."""

    def fit(self, examples: Examples, settings: S, context: TaskContext) -> FitResult:
        """Train and cross-validate a model on `examples`."""
        raise NotImplementedError

    def extend(self, model: Model, examples: Examples, settings: Any, context: TaskContext) -> FitResult:
        """Add an expert that is trained on `examples` to `model`."""
        raise NotImplementedError
