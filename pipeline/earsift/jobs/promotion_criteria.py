"""The conditions under which a candidate model may replace the current model."""

from typing import Any

from earsift.models.model import Model

_DECIMALS = 9  # gains and margins are rounded, so that floating-point error cannot decide a tie


def find_incompatibility(candidate: Model, current: Model) -> str | None:
    """Describe an output of `current` that `candidate` lacks, or return None.

    The outputs are the labels and the `extras`, which are additional probabilities such as
    `music_background`. Filters and other models may depend on any of them.
    """
    if candidate.task != current.task:
        return f"the candidate's `task` is {candidate.task}, but the current model's is {current.task}"
    missing_labels = set(current.labels) - set(candidate.labels)
    missing_extras = set(current.extras) - set(candidate.extras)
    if missing_labels or missing_extras:
        names = ", ".join(sorted(missing_labels | missing_extras))
        return f"the candidate lacks these outputs of the current model: {names}"
    if candidate.only != current.only:
        return "the candidate's `only` differs from the current model's"
    return None


def find_insufficient_gain(candidate_metrics: dict[str, Any], current_metrics: dict[str, Any]) -> str | None:
    """Describe why the gain in balanced accuracy is insufficient, or return None if it exceeds the margin."""
    gain = round(candidate_metrics["balanced_accuracy"] - current_metrics["balanced_accuracy"], _DECIMALS)
    margin = candidate_metrics["margin"]
    if gain <= 0:
        return "the candidate's balanced accuracy is not higher than the current model's"
    if gain <= margin:
        return f"the gain of {gain:.3f} does not exceed the margin of error of {margin:.3f}"
    return None


def compute_promotion_metrics(scores: dict[str, Any]) -> dict[str, Any]:
    """Return the model name, balanced accuracy and margin of error for the `scores` of `evaluate`.

    A test label that the model lacks has a recall of zero. The margin is the distance to the lower bound of
    the 95% confidence interval, or to zero if there is no interval. The bootstrap is unreliable for a rare
    label, so the margin is at least the change in balanced accuracy from one error on the rarest label.
    """
    class_sizes = [metrics["items"] for metrics in scores["classes"].values() if metrics["items"]]
    known_label_count = len(class_sizes)
    label_count = known_label_count + len(scores["unknown_labels"])
    known_lower_bound, _ = scores["intervals"]["balanced_accuracy"] or (0, 1)
    balanced_accuracy = scores["balanced_accuracy"] * known_label_count / label_count
    lower_bound = known_lower_bound * known_label_count / label_count
    min_margin = 1 / (label_count * min(class_sizes))
    margin = max(balanced_accuracy - lower_bound, min_margin)
    return {
        "model": scores["model"],
        "balanced_accuracy": balanced_accuracy,
        "margin": round(margin, _DECIMALS),
    }
