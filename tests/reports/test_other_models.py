"""The manual's recipes, on a model with the exact conditionals of a known joint distribution."""

import re

import numpy as np
import pytest

from support import ROOT

# Over three tokens with ids 2 to 4. Ids 0 and 1 are the recipes' START and MASK.
JOINT = np.pad(np.random.default_rng(0).dirichlet(np.ones(27)).reshape(3, 3, 3), (2, 0))
TOKENS = np.array([2, 4, 3])


@pytest.fixture(scope="module")
def recipes():
    text, names = (ROOT / "docs" / "other-models.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)), names)
    return names


def predict_masked(rows):
    """For each position, its log-probabilities given the ids that are not masked."""
    probabilities = np.zeros((*rows.shape, 5))
    for index, row in enumerate(rows):
        allowed = [np.arange(5) if id == 1 else [id] for id in row]
        consistent = np.zeros_like(JOINT)
        consistent[np.ix_(*allowed)] = JOINT[np.ix_(*allowed)]
        probabilities[index] = [consistent.sum(axes) for axes in ((1, 2), (0, 2), (0, 1))]
    return np.log(probabilities + 1e-30).astype("float32")


def test_the_decoder_recipe_gives_the_joint_nll(recipes):
    def predict(source, inputs):
        assert inputs[0, 0] == 0 and source.tolist() == [[7]]
        prefixes = np.where(np.tri(3, k=-1), np.roll(inputs, -1), 1)
        return predict_masked(prefixes)[range(3), range(3)][None]

    nll = recipes["compute_decoder_nll"](predict, np.array([7]), TOKENS)
    assert nll.sum() == pytest.approx(-np.log(JOINT[2, 4, 3]), 1e-5)


def test_the_pseudo_nll_conditions_on_all_other_tokens(recipes):
    marginals = np.array([JOINT[:, 4, 3].sum(), JOINT[2, :, 3].sum(), JOINT[2, 4].sum()])
    nll = recipes["compute_pseudo_nll"](predict_masked, TOKENS)
    np.testing.assert_allclose(nll, -np.log(JOINT[2, 4, 3] / marginals), 1e-5)


def test_the_diffusion_bound_is_tight_for_exact_conditionals(recipes):
    nll = recipes["compute_diffusion_bound"](predict_masked, TOKENS, sample_count=4000)
    assert nll.sum() == pytest.approx(-np.log(JOINT[2, 4, 3]), 0.02)
