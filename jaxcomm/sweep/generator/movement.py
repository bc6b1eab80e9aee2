"""Steps that move values: by fixed amounts, and by indices that may be out of range."""

import math

from jaxcomm.sweep.generator.builder import WEIGHT_LIMIT, Builder
from jaxcomm.sweep.generator.program import ProgramStep


def index(axis: int, entry: str) -> str:
    return ", ".join([":"] * axis + [entry])


def _span(b: Builder, size: int) -> tuple[str, int]:
    start = b.choices.between("start", 0, size - 1)
    stop = size - b.choices.between("short", 0, size - start - 1)
    stride = b.choices.pick("stride", (1, 1, 2, 3))
    return f"{start}:{stop}{f':{stride}' * (stride > 1)}", len(range(start, stop, stride))


def pad(b: Builder) -> None:
    axis, amounts = b.axis(), (0, 1, 2, 3, 4, -1, -2)
    before, after = b.choices.pick("before", amounts), b.choices.pick("after", amounts)
    between = b.choices.pick("between", (0, 0, 1, 2))
    config = [(before, after, between) if n == axis else (0, 0, 0) for n in range(len(b.shape))]
    size = before + after + b.shape[axis] + between * (b.shape[axis] - 1)
    code = f"lax.pad(x, {b.type}({b.choices.pick('value', (0, 5))}), {config})"
    b.add(ProgramStep("pad", code), b.resized(axis, size))


def mirror_pad(b: Builder) -> None:
    axis, mode = b.axis(2), b.choices.pick("mode", ("edge", "wrap", "reflect"))
    widths = (b.choices.between("before", 0, 3), b.choices.between("after", 1, 3))
    config = [widths if n == axis else (0, 0) for n in range(len(b.shape))]
    step = ProgramStep("mirror-pad", f"jnp.pad(x, {config}, {mode!r})")
    b.add(step, b.resized(axis, b.shape[axis] + sum(widths)))


def static_slice(b: Builder) -> None:
    axis = b.axis(2)
    span, size = _span(b, b.shape[axis])
    b.add(
        ProgramStep("slice", f"x[{index(axis, span)}]"), b.resized(axis, size), keeps_distinct=True
    )


def concatenate(b: Builder) -> None:
    axis, size = b.axis(), b.choices.pick("size", (2, 4, 8, 1, 3, 6))
    other = b.numbers("other", b.resized(axis, size))
    parts = b.choices.pick("order", (["x", other], [other, "x"], [other, "x", other]))
    shape = b.resized(axis, b.shape[axis] + size * (len(parts) - 1))
    b.add(ProgramStep("concatenate", f"jnp.concatenate([{', '.join(parts)}], {axis})"), shape)


def roll(b: Builder) -> None:
    axis = b.axis(2)
    shift = b.choices.between("shift", 1, b.shape[axis] - 1)
    b.add(ProgramStep("roll", f"jnp.roll(x, {shift}, {axis})"), keeps_distinct=True)


def flip(b: Builder) -> None:
    b.add(ProgramStep("flip", f"jnp.flip(x, {b.axis(2)})"), keeps_distinct=True)


def update(b: Builder) -> None:
    axis, method = b.axis(2), b.choices.pick("method", ("set", "add"))
    span, size = _span(b, b.shape[axis])
    values = b.numbers("values", b.resized(axis, size))
    b.add(ProgramStep("update", f"x.at[{index(axis, span)}].{method}({values})"), gain=2)


def _start(b: Builder, length: int) -> str:
    """Adds a start index, which may run past the end and is then clamped."""
    return b.integers("start", b.choices.between("start", 0, length + 2))


def dynamic_slice(b: Builder) -> None:
    axis = b.axis(2)
    size = b.choices.between("size", 1, b.shape[axis] - 1)
    code = f"lax.dynamic_slice_in_dim(x, {_start(b, b.shape[axis])}, {size}, {axis})"
    b.add(ProgramStep("dynamic-slice", code), b.resized(axis, size), keeps_distinct=True)


def dynamic_update(b: Builder) -> None:
    axis = b.axis(2)
    size = b.choices.pick("size", [1, *range(1, b.shape[axis])])
    values, start = b.numbers("values", b.resized(axis, size)), _start(b, b.shape[axis])
    b.add(
        ProgramStep(
            "dynamic-update", f"lax.dynamic_update_slice_in_dim(x, {values}, {start}, {axis})"
        )
    )


def _indices(b: Builder, length: int, unique: bool) -> list[int]:
    pool, chosen = list(range(length + 3)), []
    for n in range(min(b.choices.pick("count", (2, 4, 8, 1, 3, 6)), len(pool))):
        chosen.append(b.choices.pick(f"index {n}", pool))
        if unique:
            pool.remove(chosen[-1])
    return chosen


def gather(b: Builder) -> None:
    axis = b.axis()
    indices = _indices(b, b.shape[axis], unique=False)
    mode = b.choices.pick("mode", ("mode='clip'", "mode='fill', fill_value=0", "mode='wrap'"))
    code = f"jnp.take(x, {b.integers('indices', indices)}, {axis}, {mode})"
    b.add(ProgramStep("gather", code), b.resized(axis, len(indices)))


def scatter(b: Builder) -> None:
    # Writes to one place are defined only where they add up, or where the largest wins.
    ways = [("set", "drop"), ("add", "drop"), ("add", "clip")] + [("max", "drop")] * (
        not b.gradient
    )
    axis, (method, mode) = b.axis(), b.choices.pick("method", ways)
    indices = _indices(b, b.shape[axis], unique=method == "set")
    where = index(axis, b.integers("indices", indices))
    values = b.numbers("values", b.resized(axis, len(indices)))
    code = f"x.at[{where}].{method}({values}, mode={mode!r})"
    b.add(ProgramStep("scatter", code), gain=1 + len(indices))


def reshape(b: Builder) -> None:
    left, shape = math.prod(b.shape), []
    for n in range(b.choices.between("rank", 0, 2)):
        shape.append(b.choices.pick(f"size {n}", [d for d in range(1, left + 1) if left % d == 0]))
        left //= shape[-1]
    b.require((*shape, left) != b.shape)
    b.add(
        ProgramStep("reshape", f"x.reshape({(*shape, left)})"), (*shape, left), keeps_distinct=True
    )


def transpose(b: Builder) -> None:
    b.require(len(b.shape) > 1)
    first = b.choices.between("first", 0, len(b.shape) - 2)
    second = b.choices.between("second", first + 1, len(b.shape) - 1)
    shape = list(b.shape)
    shape[first], shape[second] = shape[second], shape[first]
    step = ProgramStep("transpose", f"jnp.swapaxes(x, {first}, {second})")
    b.add(step, tuple(shape), keeps_distinct=True)


def repeat(b: Builder) -> None:
    axis, times = b.axis(), b.choices.between("times", 2, 3)
    step = ProgramStep("repeat", f"jnp.repeat(x, {times}, {axis})")
    b.add(step, b.resized(axis, b.shape[axis] * times))


def mask(b: Builder) -> None:
    """Masks x by positions from iota, which each device must offset for its own shard."""
    axis = b.axis(2)
    limit = b.choices.between("limit", 1, b.shape[axis] - 1)
    positions = f"lax.broadcasted_iota(np.int32, x.shape, {axis})"
    other = float(WEIGHT_LIMIT) if b.type.is_float else WEIGHT_LIMIT
    b.add(ProgramStep("mask", f"jnp.where({positions} < {limit}, x, {other})"))
