"""The table of primitives, against the installed JAX."""

import gc
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcomm.device import compat
from jaxcomm.device.compat import internals, primitives
from jaxcomm.verification.programs.tracing import jaxprs

pytestmark = pytest.mark.any_jax

NAMES = [name for names in primitives.TABLE.values() for name in names.split()]
X = np.ones((8, 8), np.float32)


def test_each_name_has_one_row_and_exists():
    for module in ("pallas", "custom_partitioning"):
        importlib.import_module(f"jax.experimental.{module}")
    traced(lambda x: lax.psum(x, "a"), mapped=True)
    existing = {each.name for each in gc.get_objects() if issubclass(type(each), Primitive)}
    assert len({name.lstrip("?") for name in NAMES}) == len(NAMES)
    assert [name for name in NAMES if name[0] != "?" and name not in existing] == []


def mesh():
    return Mesh(np.array(jax.devices()[:2]), ("a",))


def traced(function, mapped=False):
    """Returns the last equation of the function, or of its body inside a shard_map."""
    if not mapped:
        return jax.make_jaxpr(function)(X).eqns[-1]
    outer = traced(compat.shard_map(function, mesh(), P("a"), P("a")))
    assert outer.primitive.name in primitives.MANUAL
    return internals.opened(outer.params["jaxpr"]).eqns[-1]


@pytest.mark.parametrize(
    ("trait", "function"),
    [
        ("CALLS", jax.jit(jnp.sin)),
        ("CALLS", jax.checkpoint(jnp.sin)),
        ("HOLDERS", lambda x: lax.scan(lambda y, _: (y, ()), x, length=2)),
        ("HOLDERS", lambda x: lax.while_loop(lambda y: y.sum() < 0, jnp.sin, x)),
        ("HOLDERS", lambda x: lax.cond(x.sum() < 0, jnp.sin, jnp.cos, x)),
        ("LAYOUT_ONLY", lambda x: lax.with_sharding_constraint(x, NamedSharding(mesh(), P()))),
        ("CALLBACKS", lambda x: jax.debug.print("{}", x)),
        ("CALLBACKS", lambda x: jax.pure_callback(np.sin, x, x)),
        ("PRODUCTS", lambda x: lax.dot(x, x)),
        ("PRODUCTS", lambda x: lax.ragged_dot(x, x[None], np.int32([8]))),
        ("SCATTER_ADDS", lambda x: x.at[np.int32([1, 1])].add(1)),
        ("SUMS", jnp.sum),
    ],
)
def test_a_public_function_gives_a_primitive_with_its_trait(trait, function):
    equation = traced(function)
    assert equation.primitive.name in getattr(primitives, trait)
    assert (internals.called_jaxpr(equation) is not None) == (trait == "CALLS")


@pytest.mark.parametrize(
    ("trait", "collective"),
    [
        ("PSUMS", lax.psum),
        ("PMAXES", lax.pmax),
        ("PMINS", lax.pmin),
        ("ALL_GATHERS", lax.all_gather),
        ("PSUM_SCATTERS", lambda x, axis: lax.psum_scatter(x, axis, tiled=True)),
    ],
)
def test_so_does_a_collective(trait, collective):
    equation = traced(lambda x: collective(x, "a"), mapped=True)
    assert equation.primitive.name in getattr(primitives, trait)


def test_a_librarys_primitive_is_a_kernel_and_those_of_arithmetic_are_not():
    product = Primitive("product")
    product.def_abstract_eval(lambda a, _: a)
    assert jaxprs.is_a_kernel(traced(lambda x: product.bind(x, x)))
    plain = (jnp.argmax, jnp.square, lambda x: x * x, lambda x: x > 0, lambda x: x.astype("f2"))
    arithmetic = jax.make_jaxpr(
        lambda x: [jax.grad(lambda x: (x + x * x).sum())(x), *(f(x) for f in plain)]
    )
    assert [
        site.name for site in jaxprs.sites(arithmetic(X)) if jaxprs.is_a_kernel(site.equation)
    ] == []


def test_drawing_numbers_is_known_as_such():
    assert primitives.is_random(traced(lambda x: jax.random.bits(jax.random.key(0))).primitive.name)
