"""The types of generated values, each with the whole numbers that it holds exactly."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    """A dtype, which prints as an expression, and the largest integer that it may hold."""

    code: str
    largest: int

    def __str__(self) -> str:
        return self.code

    @property
    def is_float(self) -> bool:
        return "float" in self.code

    @property
    def is_wide(self) -> bool:
        return self.code.endswith("64")

    def cast(self, numbers: str) -> str:
        """Returns a float32 expression cast to this type."""
        return numbers if self == FLOAT32 else f"{numbers}.astype({self})"


FLOAT32 = DType("np.float32", 2**24 - 1)
FLOAT64 = DType("np.float64", 2**53 - 1)
FLOAT16 = DType("np.float16", 2**11 - 1)
BFLOAT16 = DType("jnp.bfloat16", 2**8 - 1)
INT8 = DType("np.int8", 2**7 - 1)
UINT8 = DType("np.uint8", 2**8 - 1)
INT16 = DType("np.int16", 2**15 - 1)
UINT16 = DType("np.uint16", 2**16 - 1)
INT32 = DType("np.int32", 2**31 - 1)
# Reports show wrong values as doubles, so these stay where doubles are exact.
INT64 = DType("np.int64", FLOAT64.largest)
UINT64 = DType("np.uint64", FLOAT64.largest)
