"""Steps that use a value twice, where the compiler must not overwrite it or merge the uses."""

from jaxcomm.sweep.generator.chains.builder import ChainBuilder
from jaxcomm.sweep.generator.movement import index
from jaxcomm.sweep.generator.program import ProgramStep

_FIRST, _SECOND = ([False] + [True] * 99, (False, False, True)), ((False, True),)


def fork(b: ChainBuilder) -> None:
    """Adds two branches from one value and joins them. Either may be the value itself."""
    scope, ends, functions = b.choices.scope, [], []
    for side, odds in (("left", _FIRST), ("right", _SECOND)):
        b.choices.scope = f"{scope}{side}: "
        ends.append(b.inner(b.shape).extended(odds))
        functions.append(b.adopt(ends[-1], side))
    b.choices.scope = scope
    left, right = ends
    b.require(left.steps or right.steps)
    b.require(left.type == right.type)
    one, other = (f"{each.name}(x)" if each.steps else "x" for each in functions)
    b.type, b.gain, b.degree = left.type, max(left.gain, right.gain), max(left.degree, right.degree)
    shape, gain = left.shape, 1
    if left.shape == right.shape:
        join = b.choices.pick("join", ["sum", "product", *["maximum"] * (not b.gradient)])
        code, gain = {
            "sum": (f"{one} + 2 * {other}", 3),
            "product": (f"{one} * {other}", min(left.gain, right.gain)),
            "maximum": (f"jnp.maximum({one}, {other})", 1),
        }[join]
        b.degree = left.degree + right.degree if join == "product" else b.degree
    else:
        pairs = enumerate(zip(left.shape, right.shape, strict=False))
        axes = [axis for axis, (m, n) in pairs if m != n]
        b.require(len(left.shape) == len(right.shape) and len(axes) == 1)
        code = f"jnp.concatenate([{one}, {other}], {axes[0]})"
        shape = left.resized(axes[0], left.shape[axes[0]] + right.shape[axes[0]])
    b.add(ProgramStep("fork", code, calls=tuple(f for f in functions if f.steps)), shape, gain)


def self_update(b: ChainBuilder) -> None:
    """Writes a slice of x into x. The part that is read may overlap the part that is written."""
    axis = b.axis(2)
    length = b.shape[axis]
    size = length - b.choices.pick("rest", [n for n in (1, 1, 2, 3, length // 2) if n < length])
    source, target = b.choices.pick("direction", ((0, length - size), (length - size, 0)))
    part = f"x[{index(axis, f'{source}:{source + size}')}]"
    method = b.choices.pick("method", ("set", "add", "static", "dynamic"))
    if method in ("set", "add"):
        code = f"x.at[{index(axis, f'{target}:{target + size}')}].{method}({part})"
    else:
        start = b.integers("start", target) if method == "dynamic" else target
        code = f"lax.dynamic_update_slice_in_dim(x, {part}, {start}, {axis})"
    b.add(ProgramStep("self-update", code), gain=1 + (method == "add"))


def stencil(b: ChainBuilder) -> None:
    """Adds a sum of two shifts of x, in one of the ways in which libraries write a shift."""
    axis = b.axis(2)
    length = b.shape[axis]

    def padded(before: int, after: int) -> str:
        config = [(before, after, 0) if n == axis else (0, 0, 0) for n in range(len(b.shape))]
        return f"lax.pad(x, {b.type}(0), {config})"

    def shifted(by: int, way: str) -> str:
        ends = {
            "slices": f"x[{index(axis, f'{-by}:')}], x[{index(axis, f':{-by}')}]",
            "pads": f"{padded(by - length, 0)}, {padded(0, -by)}",
        }
        return f"jnp.concatenate([{ends[way]}], {axis})" if way in ends else padded(by, -by)

    way = b.choices.pick("way", ("slices", "pads", "pads", "zeros"))
    one, other = (shifted(b.choices.between(f"shift {n}", 1, length - 1), way) for n in range(2))
    b.add(ProgramStep("stencil", f"{one} + 2 * {other}"), gain=3)


def square(b: ChainBuilder) -> None:
    b.degree *= 2
    b.add(ProgramStep("square", "x * x"), gain=b.gain, keeps_distinct=True)


def spread(b: ChainBuilder) -> None:
    """Adds a reduction that is broadcast back, as in a normalisation."""
    axis = b.axis(2)
    kind = b.choices.pick("kind", ["sum", *["max"] * (not b.gradient)])
    code = f"x + x.{kind}({axis}, keepdims=True)" + f".astype({b.type})" * (not b.type.is_float)
    b.add(ProgramStep("spread", code), gain=1 + (b.shape[axis] if kind == "sum" else 1))
