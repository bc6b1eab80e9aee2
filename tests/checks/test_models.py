"""The data and the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from jaxcomm.checks.programs.layouts import LAYOUTS, fitted
from jaxcomm.models import reference
from jaxcomm.models.data import solved
from jaxcomm.models.problem import Problem, as_float64


def test_the_references_gradients_match_finite_differences():
    problem = Problem(exact=False, width=8, batch=4)
    data, step = solved(problem, 0)
    for layer, leaf, index in [("layer0", "kernel", (1, 2)), ("layer2", "bias", 5)]:
        losses = []
        for nudge in (1e-6, -1e-6):
            params = as_float64(data.params)
            params[layer][leaf][index] += nudge
            losses.append(reference.train_step(problem, replace(data, params=params))["loss"])
        slope = (losses[0] - losses[1]) / 2e-6
        assert step["grads"][layer][leaf][index] == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("devices", [2, 3, 5, 6, 7, 63, 64, 255])
def test_exact_data_exists_for_any_count_and_is_mostly_not_zero(devices):
    for layout in ("fsdp", "tensor"):
        problem = fitted([(LAYOUTS[layout], devices)], exact=True)
        for grads in solved(problem, devices)[1]["grads"].values():
            assert np.count_nonzero(grads["kernel"]) > 0.5 * problem.width**2


def test_the_reference_refuses_data_that_could_round():
    problem = Problem(exact=True)
    data, _ = solved(problem, 0)
    with pytest.raises(reference.WouldRound):
        reference.train_step(problem, replace(data, x=data.x * 100))


def test_seeds_give_different_data():
    assert not np.array_equal(solved(Problem(True), 0)[0].x, solved(Problem(True), 1)[0].x)
