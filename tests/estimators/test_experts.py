"""`MixtureOfExperts` as a scikit-learn classifier, on the iris data set."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from earsift.estimators import MixtureOfExperts

X, Y = load_iris(return_X_y=True)
SPECIES_NAMES = np.array(["setosa", "versicolor", "virginica"])[Y]


def test_pipeline_grid_search():
    pipeline = make_pipeline(PCA(3), MixtureOfExperts(2, hidden_layer_size=16, random_state=0))
    search = GridSearchCV(pipeline, {"mixtureofexperts__max_iter": [1, 20]}, cv=2).fit(X, SPECIES_NAMES)
    assert search.best_params_ == {"mixtureofexperts__max_iter": 20}
    assert np.mean(search.predict(X) == SPECIES_NAMES) > 0.85


def test_fit_is_reproducible():
    mixture = MixtureOfExperts("auto", hidden_layer_size=8, max_iter=2, random_state=0)
    first, second = (clone(mixture).fit(X, Y, groups=np.arange(150) // 2) for _ in range(2))
    assert np.array_equal(first.predict_proba(X), second.predict_proba(X))


@pytest.mark.parametrize("parameters", [{"weighting": "gated"}, {"n_experts": 0}, {"alpha": -1}])
def test_invalid_parameters_raise_value_error(parameters):
    with pytest.raises(ValueError, match=next(iter(parameters))):
        MixtureOfExperts(**parameters).fit(X, Y)


def test_more_experts_than_samples_raises_value_error():
    with pytest.raises(ValueError, match="experts=200"):
        MixtureOfExperts(200).fit(X, Y)
