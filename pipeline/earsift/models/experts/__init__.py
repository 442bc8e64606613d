"""Harb, Chen and Auloge's mixture of experts for audio classification.

=================================================  =====================================================
In the paper                                       Implementation
=================================================  =====================================================
Piecewise Gaussian features: the mean and          `earsift.audio.features.windows`,
variance of each log-mel band over a window        `mixture.WindowEncoder`
An expert: an MLP with one hidden layer            `mixture.MLP`, `fitting.fit_mlp`
Splitting the data, sequentially or by k-means     `fitting.partition_sequentially`,
                                                   `fitting.ExpertsTrainer`
Choosing the number of experts                     `fitting.score_data_fraction`,
                                                   `fitting.select_expert_count`
The sum, product and majority-vote rules           `mixture.combine_posteriors`
Equal weights, and adding an expert later          `mixture.ExpertMixture.add_expert`
Weights from a gating network                      `fitting.ExpertsTrainer.assemble`,
                                                   `mixture.ExpertMixture.predict_proba`
Novelty weights, from the training time            `fitting.count_epochs_to_learn`,
T(E_i, E_j) of expert i on subset j                `fitting.ExpertsTrainer.fit_expert`
Weights inverse to the development error           `fitting.ExpertsTrainer.fit_expert`
Decisions averaged over several windows            `mixture.score_passages`
=================================================  =====================================================

Not in the paper: log variances, the correction for class priors, and calibrated probabilities.
docs/papers.md repeats the paper's experiments.
"""
