"""Steps that run others on parts of a value: vmap, shard_map, and gradients inside shard_map."""

import math
from dataclasses import replace

from jaxcomm.sweep.generator import dtypes
from jaxcomm.sweep.generator.builder import WEIGHT_LIMIT
from jaxcomm.sweep.generator.chains.builder import ChainBuilder
from jaxcomm.sweep.generator.manual import split
from jaxcomm.sweep.generator.program import ProgramStep

_BODY = ([False] + [True] * 99, (False, False, True))
_MOST_ROWS_WITH_OWN_ARGUMENTS = 16


def vmap(b: ChainBuilder) -> None:
    b.require(len(b.shape) > 1)
    axis, known = b.axis(), len(b.arguments)
    rows, body = b.shape[axis], b.inner(b.without(axis), is_mapped=True).extended(_BODY)
    b.require(body.steps)
    names = []
    if not b.depth and rows <= _MOST_ROWS_WITH_OWN_ARGUMENTS and b.choices.flag("own arguments"):
        names = _one_for_each_row(body, known, rows)
    function, out = b.adopt(body, "row", *names), b.choices.between("out", 0, len(body.shape))
    b.become(body)
    axes = (axis, *[0] * len(names)) if names else axis
    code = f"jax.vmap({function.name}, {axes}, {out})({', '.join(function.parameters)})"
    shape = (*body.shape[:out], rows, *body.shape[out:])
    b.add(ProgramStep("vmap", code, calls=(function,)), shape, keeps_distinct=True)


def _one_for_each_row(b: ChainBuilder, first: int, rows: int) -> list[str]:
    """Gives the arguments from `first` on a leading axis, keeping distinct indices distinct."""
    for n, (argument, shape) in enumerate(b.arguments[first:], first):
        row = f"np.roll({argument.value}, n)" if shape else f"{argument.value} + np.int32(n)"
        value, shape = f"np.stack([{row} for n in range({rows})])", (rows, *shape)
        spec = b.layout(f"{argument.name} rows layout", shape)
        b.arguments[n] = (replace(argument, value=value, spec=spec), shape)
    return [argument.name for argument, _ in b.arguments[first:]]


def _split_axis(b: ChainBuilder) -> tuple[str, int, int]:
    """Draws a mesh axis, and returns it with its size and a dimension that it divides."""
    name, count = b.choices.pick("mesh axis", list(b.mesh.items()))
    fitting = [axis for axis, size in enumerate(b.shape) if size % count == 0]
    b.require(fitting and not b.is_mapped)
    return name, count, b.choices.pick("axis", fitting)


def _may_differentiate(b: ChainBuilder) -> bool:
    return not b.gradient and b.type in (dtypes.FLOAT32, dtypes.FLOAT64)


def per_device(b: ChainBuilder) -> None:
    """Runs other steps, or their gradient, on each device's shard.

    Only the shard is differentiated: releases differ on whether they sum the gradient of a
    replicated value.
    """
    name, count, axis = _split_axis(b)
    body = b.inner(b.resized(axis, b.shape[axis] // count), is_mapped=True)
    differentiates = _may_differentiate(b) and b.choices.flag("gradient")
    if differentiates:
        body.gradient, body.degree = True, 1
    body = body.extended(_BODY)
    b.require(body.steps and (differentiates or len(body.shape) > axis))
    function = b.adopt(body, "share")
    if differentiates:
        total = f"({function.name}(x) * {b.type.cast(f'numbers({body.shape}, {WEIGHT_LIMIT})')})"
        local, shape = f"jax.grad(lambda x: {total}.sum())", b.shape
        b.gain = body.gain * WEIGHT_LIMIT * math.prod(body.shape) * body.degree
    else:
        local, shape = function.name, body.resized(axis, body.shape[axis] * count)
        b.become(body)
    specs = f"in_specs={split(name, axis)}, out_specs={split(name, axis)}"
    code = f"shard_map({local}, mesh=mesh(), {specs})(x)"
    plain = f"jnp.concatenate([{local}(x) for x in jnp.split(x, {count}, {axis})], {axis})"
    operation = "gradient-in-shard-map" if differentiates else "shard-map"
    b.add(ProgramStep(operation, code, plain, (function,)), shape)


def collective_gradient(b: ChainBuilder) -> None:
    """Each device differentiates its own loss, and the collective's transpose joins them."""
    name, count, axis = _split_axis(b)
    b.require(_may_differentiate(b))
    length, share = b.shape[axis], b.shape[axis] // count
    pairs = [(source, (source + 1) % count) for source in range(count)]
    kinds = [
        (f"ppermute(x, {name!r}, {pairs})", f"jnp.roll(x, {share}, {axis})", length),
        (
            f"all_gather(x, {name!r}, axis={axis}, tiled=True)",
            f"jnp.concatenate([x] * {count}, {axis})",
            length * count,
        ),
        (
            f"psum_scatter(x, {name!r}, scatter_dimension={axis}, tiled=True)",
            f"sum(jnp.split(x, {count}, {axis}))",
            share,
        ),
    ]
    collective, twin, size = b.choices.pick("collective", kinds[: 2 + (share % count == 0)])
    weights, spec = b.numbers("weights", b.resized(axis, size)), split(name, axis)

    def gradient(of: str) -> str:
        return f"jax.grad(lambda x, w: (w * {of} ** 2).sum())"

    local = gradient(f"lax.{collective}")
    code = f"shard_map({local}, mesh=mesh(), in_specs={spec}, out_specs={spec})(x, {weights})"
    step = ProgramStep("collective-gradient", code, f"{gradient(twin)}(x, {weights})")
    b.add(step, gain=2 * WEIGHT_LIMIT * count)
