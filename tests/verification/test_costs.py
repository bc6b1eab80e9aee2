"""What is read from a compiled program, and --target where it cannot work."""

import importlib.util

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcomm.core.costs import Cost
from jaxcomm.core.errors import UsageError
from jaxcomm.core.targets import model_named
from jaxcomm.device import compat
from jaxcomm.verification.programs.costs.measuring import with_figures
from jaxcomm.verification.programs.exactly import with_whole_convolutions
from tests.cases import run, write_case

SHAPES = "def make_args(): return (jax.ShapeDtypeStruct((8,), np.float32),)"


def _total(x):
    return (x * x).sum(0)


@pytest.mark.any_jax
def test_a_collective_has_its_bytes_and_its_line():
    rows = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("a",)), P("a"))
    with compat.with_source_lines():
        lowered = jax.jit(_total).lower(jax.ShapeDtypeStruct((8, 300), np.float32, sharding=rows))
    cost = with_figures(Cost(), lowered.compile())
    assert (cost.arguments, cost.results, cost.traffic) == (4800, 1200, "1 all-reduce of 1.2 KiB")
    assert cost.collectives[0].source == f"{__file__}:{_total.__code__.co_firstlineno + 1}"


@pytest.mark.parametrize(
    ("given", "model"),
    [("h100", "H100"), ("NVIDIA A800-SXM4-80GB", "A800"), ("a100 40GB", "A100-40")],
)
def test_a_card_may_be_named_as_people_write_it(given, model):
    assert model_named(given) == model


def test_an_unknown_card_gets_the_list():
    with pytest.raises(UsageError, match=r"T4, .*B200"):
        model_named("H1000")


def test_shapes_without_a_target_give_no_verdict(tmp_path):
    done = run("verify", write_case(tmp_path, "shapes", SHAPES))
    assert done.code == 2 and "give --target" in done.text


def test_a_missing_gpu_compiler_is_not_the_fault_of_the_program(tmp_path):
    done = run("verify", write_case(tmp_path, "shapes", SHAPES), "--target", "H100")
    has_one = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    causes = [found["cause"] for found in done.findings]
    assert (done.code, causes) == ((0, []) if has_one else (2, ["not-compiled"])), done.text


@pytest.mark.any_jax
def test_the_sweep_rounds_the_convolutions_of_a_gradient_too():
    def gradient(x, kernel):
        return jax.grad(lambda x: jax.lax.conv(x, kernel, (1,), "SAME").sum())(x)

    x, kernel = np.ones((1, 1, 4), np.float32), np.full((1, 1, 3), 1.001, np.float32)
    assert jax.jit(with_whole_convolutions(gradient))(x, kernel).tolist() == [[[2, 3, 3, 2]]]
