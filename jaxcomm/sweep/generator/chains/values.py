"""Steps that change the type, the rank or the size of values, or pass through other types."""

from jaxcomm.sweep.generator import dtypes
from jaxcomm.sweep.generator.chains.builder import ChainBuilder
from jaxcomm.sweep.generator.program import ProgramStep

NARROW = (dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16, dtypes.BFLOAT16, dtypes.FLOAT16)
WIDE = (dtypes.FLOAT64, dtypes.INT64, dtypes.UINT64)
# An FFT's error is a few epsilons of its input's sum. Below this sum, that is far below 0.5.
_LARGEST_SUM_TO_TRANSFORM = 2**13


def convert(b: ChainBuilder) -> None:
    types = (dtypes.FLOAT32, dtypes.INT32, *NARROW, *WIDE * 2 * b.x64)
    code = b.convert(b.choices.pick("type", [each for each in types if each != b.type]))
    b.add(ProgramStep("convert", code), keeps_distinct=True)


def scale(b: ChainBuilder) -> None:
    """Scales x by a constant. In a 64-bit type the values then need more than 32 bits."""
    factor = 2**32 + 1 if b.type.is_wide else 2
    b.add(ProgramStep("scale", f"x * {factor}"), gain=factor, keeps_distinct=True)


def expand(b: ChainBuilder) -> None:
    axis, size = b.choices.between("axis", 0, len(b.shape)), b.choices.pick("size", (1, 1, 1, 2, 4))
    shape, code = (*b.shape[:axis], size, *b.shape[axis:]), f"jnp.expand_dims(x, {axis})"
    code = f"jnp.broadcast_to({code}, {shape})" if size > 1 else code
    b.add(ProgramStep("expand", code), shape, keeps_distinct=size == 1)


def top_k(b: ChainBuilder) -> None:
    """Adds a top_k, with its values and its indices concatenated."""
    b.require(b.shape and 1 < b.shape[-1] <= b.type.largest)
    b.forbid_ties()
    k = b.choices.between("k", 1, min(b.shape[-1], 16))
    code = f"jnp.concatenate([part.astype({b.type}) for part in lax.top_k(x, {k})], -1)"
    b.gain = max(b.gain, b.shape[-1])
    b.add(ProgramStep("top-k-indices", code), (*b.shape[:-1], 2 * k))


def fft(b: ChainBuilder) -> None:
    """Adds two FFTs, which give whole numbers again up to an error that rounding removes."""
    axis = b.axis(2)
    n = b.shape[axis]
    b.require(n <= 64)
    x = b.convert(dtypes.FLOAT64 if b.x64 else dtypes.FLOAT32, _LARGEST_SUM_TO_TRANSFORM // n)
    ways = (
        f"jnp.fft.fft(jnp.fft.fft({x}, axis={axis}), axis={axis}) / {n}",
        f"jnp.fft.ifft(jnp.fft.fft({x}, axis={axis}), axis={axis})",
        f"jnp.fft.irfft(jnp.fft.rfft({x}, axis={axis}), {n}, axis={axis})",
    )
    b.add(ProgramStep("fft", f"jnp.round(abs({b.choices.pick('way', ways)}))"), keeps_distinct=True)
