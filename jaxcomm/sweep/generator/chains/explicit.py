"""Steps under explicit axes, where JAX and not the compiler works out the layouts."""

from jaxcomm.sweep.generator.arithmetic import LETTERS
from jaxcomm.sweep.generator.builder import WEIGHT_LIMIT
from jaxcomm.sweep.generator.chains.builder import ChainBuilder
from jaxcomm.sweep.generator.program import ProgramStep, Shape, Spec


def step(operation: str, body: str, plain: str, operands: dict[str, Spec]) -> ProgramStep:
    """Returns a step whose `body` runs under explicit axes, with operands sharded as given."""
    names, specs = ", ".join(operands), "".join(f"{_p(spec)}, " for spec in operands.values())
    code = f"jax.sharding.explicit_axes(lambda {names}: {body}, in_sharding=({specs}))({names})"
    return ProgramStep(f"explicit-{operation}", code, plain)


def _p(spec: Spec, **more: set[str]) -> str:
    return f"P({', '.join([*map(repr, spec), *(f'{k}={v}' for k, v in more.items())])})"


def _axes_in(spec: Spec) -> list[str]:
    return [
        axis for entry in spec for axis in (entry if isinstance(entry, tuple) else [entry]) if axis
    ]


def _layout(b: ChainBuilder, name: str, shape: Shape) -> Spec:
    """Draws a spec that has an entry for every dimension."""
    b.require(shape and not b.is_mapped)
    return b.layout(name, shape) or (None,) * len(shape)


def lookup(b: ChainBuilder) -> None:
    """Looks up rows of a table. If it is marked `reduced`, its gradient is summed only there."""
    spec, shape = _layout(b, "table", b.shape), b.choices.pick("tokens", ((4,), (2, 4), (4, 4)))
    value = f"numbers({shape}).astype(np.int32) * 5 % {b.shape[0]}"
    tokens, of_tokens = b.argument("tokens", value, shape, False), _layout(b, "ids", shape)
    result, table = (*shape, *b.shape[1:]), "x"
    out = _layout(b, "rows", result) if b.choices.flag("other layout", 4) else of_tokens
    free = [axis for axis in _axes_in(of_tokens) if axis not in _axes_in(spec)]
    if free and (marked := b.choices.pick("reduced", [None, *free * 3])):
        table = f"jax.sharding.reshard(x, {_p(spec, reduced={marked})})"
    body = f"{table}.at[{tokens}].get(out_sharding={_p(out)})"
    b.add(step("lookup", body, f"x[{tokens}]", {"x": spec, tokens: of_tokens}), result)


def dot(b: ChainBuilder) -> None:
    """Adds a matrix product whose partial sums may stay `unreduced` until a reshard."""
    spec, axis, letters = _layout(b, "x", b.shape), b.axis(), LETTERS[: len(b.shape)]
    columns = b.choices.pick("columns", (2, 4, 8))
    weights, result = b.numbers("weights", (b.shape[axis], columns)), b.resized(axis, columns)
    formula = f"{letters},{letters[axis]}z->{letters.replace(letters[axis], 'z')}"
    product = f"jnp.einsum({formula!r}, x, {weights}, precision='highest'"
    out = _p(_layout(b, "product", result))
    body = f"{product}, out_sharding={out})"
    if isinstance(summed := spec[axis], str) and b.choices.flag("unreduced"):
        partial = _p((*spec[:axis], None, *spec[axis + 1 :]), unreduced={summed})
        body = f"jax.sharding.reshard({product}, out_sharding={partial}), {out})"
    operands = {"x": spec, weights: (spec[axis], None)}
    b.add(step("dot", body, f"{product})", operands), result, WEIGHT_LIMIT * b.shape[axis])


def reshape(b: ChainBuilder) -> None:
    b.require(len(b.shape) > 1)
    spec, axis = _layout(b, "x", b.shape), b.choices.between("axis", 0, len(b.shape) - 2)
    shape = (*b.shape[:axis], b.shape[axis] * b.shape[axis + 1], *b.shape[axis + 2 :])
    body = f"lax.reshape(x, {shape}, out_sharding={_p(_layout(b, 'merged', shape))})"
    b.add(step("reshape", body, f"x.reshape({shape})", {"x": spec}), shape, keeps_distinct=True)


def reduce(b: ChainBuilder) -> None:
    spec, axis = _layout(b, "x", b.shape), b.axis(2)
    body = f"jnp.sum(x, {axis}, {b.type})"
    b.add(step("sum", body, body, {"x": spec}), b.without(axis), b.shape[axis])
