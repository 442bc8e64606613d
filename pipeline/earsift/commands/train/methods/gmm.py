"""The `gmm` method: one mixture per class, and Bayes' rule (Moreno and Rifkin, section 4.1)."""

from dataclasses import dataclass
from itertools import batched
from typing import ClassVar, override

import numpy as np

from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.commands.train.cross_validation import calibrate_rows, list_validation_folds, score_folds
from earsift.commands.train.distributed_em import (
    PAPER_MIXTURE_SETTINGS,
    MixtureSettings,
    create_class_specs,
    describe_mixtures,
    fit_mixtures,
)
from earsift.commands.train.methods.method import FitResult, Method
from earsift.models.fisher.bayes import (
    BayesHead,
    LikelihoodEncoder,
    Priors,
    compute_log_posteriors,
    compute_log_priors,
)


@dataclass(frozen=True)
class GMMSettings(MixtureSettings):
    """The settings of the `gmm` method."""

    # "balanced" starts from equal priors, which calibration tunes; "files" uses the class frequencies.
    priors: Priors = "balanced"


class GMMMethod(Method[GMMSettings]):
    """Generative classification with Gaussian mixtures."""

    defaults = GMMSettings()
    presets: ClassVar = {"paper": GMMSettings(**PAPER_MIXTURE_SETTINGS, priors="files")}
    relative_cost = 3

    @override
    def fit(self, examples: Examples, settings: GMMSettings, context: TaskContext) -> FitResult:
        # The mixtures of every fold are fitted in the same EM iterations as the final ones.
        folds = list_validation_folds(examples)
        label_count = len(examples.labels)
        specs = create_class_specs(examples, examples.is_usable, settings.components)
        for fold in folds:
            specs += create_class_specs(
                examples, examples.fold != fold, settings.components, ", excluding one fold,"
            )
        states = fit_mixtures(examples, specs, settings, context)
        mixtures = [state.mixture.astype(np.float32) for state in states]
        final_encoder, *fold_encoders = (
            LikelihoodEncoder(settings.cepstra, class_mixtures, settings.passage_frames)
            for class_mixtures in batched(mixtures, label_count, strict=True)
        )
        scorers = {fold: encoder.encode for fold, encoder in zip(folds, fold_encoders, strict=True)}
        held_out = score_folds(examples, scorers, settings.passage_frames, context)

        priors = compute_log_priors(
            np.bincount(examples.label[examples.is_usable], minlength=label_count), settings.priors
        )
        scores = compute_log_posteriors(held_out.values, priors)
        calibration = calibrate_rows(examples, held_out, scores, balance=settings.priors == "balanced")
        head = BayesHead(priors, calibration)
        probabilities = examples.average_by_example(held_out, head.predict(held_out.values))
        card = {"mixtures": describe_mixtures(specs[:label_count], states)}
        return FitResult(final_encoder, head, probabilities, card)
