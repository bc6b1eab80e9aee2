"""Products in the forms that the compiler hands to a library, or fuses with what follows."""

from jaxcomm.sweep.generator import dtypes
from jaxcomm.sweep.generator.arithmetic import LETTERS
from jaxcomm.sweep.generator.builder import WEIGHT_LIMIT
from jaxcomm.sweep.generator.chains.builder import ChainBuilder
from jaxcomm.sweep.generator.program import ProgramStep

_ACCUMULATORS = {
    dtypes.INT8: dtypes.INT32,
    dtypes.BFLOAT16: dtypes.FLOAT32,
    dtypes.FLOAT16: dtypes.FLOAT32,
}


def _summed(b: ChainBuilder, code: str, axis: int) -> str:
    return f"jnp.sum({code}, {axis}{f', {b.type}' * (not b.type.is_float)})"


def weighted_sum(b: ChainBuilder) -> None:
    axis = b.axis(2)
    leading = b.choices.pick("leading axes", [0, 0, *range(len(b.shape))])
    code = _summed(b, f"x * {b.numbers('weights', b.shape[leading:])}", axis)
    b.add(ProgramStep("weighted-sum", code), b.without(axis), WEIGHT_LIMIT * b.shape[axis])


def row_norms(b: ChainBuilder) -> None:
    """Adds a small layer and its loss, written for one example and vmapped."""
    b.require(len(b.shape) == 2)
    (rows, width), columns = b.shape, b.choices.pick("columns", (3, 2, 3, 4, 5))
    product = f"jnp.dot({b.numbers('weights', (columns, width))}, row, precision='highest')"
    code = f"jax.vmap(lambda row: {_summed(b, f'jnp.square({product})', 0)})(x)"
    b.degree *= 2
    b.add(ProgramStep("row-norms", code), (rows,), b.gain * (WEIGHT_LIMIT * width) ** 2 * columns)


def narrow_dot(b: ChainBuilder) -> None:
    """Adds a product with narrow operands and a wide accumulator, as tensor cores use."""
    axis, letters = b.axis(), LETTERS[: len(b.shape)]
    narrow = b.type if b.type in _ACCUMULATORS else b.choices.pick("type", list(_ACCUMULATORS))
    x, columns = b.convert(narrow), b.choices.pick("columns", (2, 8, 16, 32, 64, 5))
    sizes = {letters[axis]: b.shape[axis], "z": columns}
    order = "".join(sizes)[:: b.choices.pick("order", (1, -1))]
    weights = b.numbers("weights", tuple(sizes[letter] for letter in order))
    formula = f"{letters},{order}->{letters.replace(letters[axis], 'z')}"
    b.type = _ACCUMULATORS[narrow]
    code = f"jnp.einsum({formula!r}, {x}, {weights}, preferred_element_type={b.type})"
    b.add(ProgramStep("narrow-dot", code), b.resized(axis, columns), WEIGHT_LIMIT * b.shape[axis])


def ragged_dot(b: ChainBuilder) -> None:
    """Adds a ragged_dot whose groups cover every row, since leftover rows are undefined."""
    b.require(len(b.shape) == 2 and b.type.is_float and not b.is_mapped)
    rows, width = b.shape
    groups, columns = b.choices.pick("groups", (2, 4, 3)), b.choices.pick("columns", (2, 4, 6, 16))
    ends = sorted(b.choices.between(f"end {n}", 0, rows) for n in range(groups - 1))
    sizes = [end - start for start, end in zip([0, *ends], [*ends, rows], strict=True)]
    experts = b.numbers("experts", (groups, width, columns))
    code = f"lax.ragged_dot(x, {experts}, {b.integers('sizes', sizes)}, precision='highest')"
    b.add(ProgramStep("ragged-dot", code), (rows, columns), WEIGHT_LIMIT * width)
