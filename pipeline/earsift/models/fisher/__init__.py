"""Moreno and Rifkin, "Using the Fisher kernel method for Web audio classification".

=================================================  =====================================================
In the paper                                       Implementation
=================================================  =====================================================
13 cepstra and their deltas, mean-normalized       `earsift.audio.features.cepstra`
Equation 1: likelihood under a diagonal GMM        `gmm.GaussianMixture`, `gmm.compute_log_densities`
EM training of one GMM for each class              `gmm.compute_statistics` (E step),
                                                   `em.estimate_parameters` (M step), `em.fit_mixture`
Equation 2: Bayes' rule                            `bayes.compute_log_posteriors`, `bayes.BayesHead`
Section 2.2: the Fisher score                      `vectors.FisherScores`
Equation 4: the score for the means                `vectors.compute_mean_scores`
The scores for the priors and the variances        `vectors.compute_prior_scores`,
                                                   `vectors.compute_variance_scores`
Section 4.2: merging the class GMMs                `gmm.merge_mixtures`
Section 4.2: Gaussian and polynomial SVMs          `svm.Kernel`, `svm.BinarySVMs`, `svm_fitting`
Section 4.2: one-vs-one, one-vs-all and hybrid     `svm.build_code_matrix`, `svm.select_by_vote`
=================================================  =====================================================

Not in the paper: the "normalised" scaling of `vectors.FisherScores`, the dimensionality reduction in `pca`,
the Nyström solver, and calibrated probabilities. docs/papers.md repeats the paper's experiments.
"""
