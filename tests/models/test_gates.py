"""Resolving the `only` dependencies between models.

A gate (`Model.only`) restricts a model to the audio to which another model assigns a given label.
"""

from dataclasses import replace

import pytest

from earsift import UsageError
from earsift.models.base import Gate
from earsift.models.model import resolve_gates
from tests.models.signals import GENDER_MODEL


def make_model(task, gate_task, gate_label="female"):
    return replace(GENDER_MODEL, task=task, only=Gate(gate_task, gate_label))


def test_bundled_gates_are_added_in_dependency_order():
    models = resolve_gates([make_model("age", "voice"), make_model("voice", "gender")])
    assert [model.task for model in models] == ["content", "gender", "voice", "age"]


def test_ignore_missing_removes_gate():
    (model,) = resolve_gates([make_model("age", "voice")], ignore_missing=True)
    assert (model.task, model.only) == ("age", None)


@pytest.mark.parametrize(
    ("models", "pattern"),
    [
        ([make_model("age", "voice")], "voice"),
        ([make_model("age", "content", "laughter")], "laughter"),
        ([make_model("age", "voice"), make_model("voice", "age")], "'age' and 'voice'"),
    ],
    ids=["missing-task", "unknown-label", "cycle"],
)
def test_invalid_gate_is_rejected(models, pattern):
    with pytest.raises(UsageError, match=pattern):
        resolve_gates(models)
