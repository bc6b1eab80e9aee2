"""Evaluates a program one operation at a time, so the compiler never sees two together."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxcomm.device import compat
from jaxcomm.device.compat import Equation, Jaxpr
from jaxcomm.verification.programs.reference.interpreter import OneDevice, axes_by_dimension
from jaxcomm.verification.programs.tracing import arguments, jaxprs

# Beyond this many operations, which take some seconds, what is left of a loop is compiled.
_MOST_OPERATIONS = 50_000
_LEAST_BYTES_ALLOWED = 1 << 30
_ROUNDING_OF_COPIES = 1e-4


def fits_in_memory(jaxpr: Jaxpr) -> bool:
    """The compiler may never build a large value whole. This evaluation has to."""

    def size(aval: Any) -> int:
        return int(math.prod(aval.shape) * aval.dtype.itemsize)

    at_hand = sum(map(size, (*jaxpr.in_avals, *jaxpr.out_avals)))
    return max(map(size, jaxprs.types_in(jaxpr)), default=0) <= max(_LEAST_BYTES_ALLOWED, at_hand)


class OpByOp(OneDevice):
    """Runs outside jit. `on_operation` is told of each, as a sign of life."""

    def __init__(self, on_operation: Callable[[], None]) -> None:
        self._on_operation, self._operations = on_operation, 0
        self.compiled_a_loop = False
        self.longest_loop = 0
        self.copies_differ = False  # where a shard_map claims one value

    def compute(self, equation: Equation, inputs: list[Any], **changes: Any) -> list[Any]:
        self._operations += 1
        self._on_operation()
        return super().compute(equation, inputs)

    def scan(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        if not length or self._operations + length * len(jaxprs.sites(body)) > _MOST_OPERATIONS:
            return self._compiled(equation, inputs)
        constants, carried = compat.scan_counts(equation)
        carry, rows = inputs[constants : constants + carried], {}
        for turn in range(length)[:: -1 if equation.params["reverse"] else 1]:
            slices = [
                lax.dynamic_index_in_dim(each, np.int32(turn), keepdims=False)
                for each in inputs[constants + carried :]
            ]
            outputs = self.run(body, [*inputs[:constants], *carry, *slices])
            carry, rows[turn] = outputs[:carried], outputs[carried:]
        columns = zip(*(rows[turn] for turn in range(length)), strict=True)
        return [*carry, *map(jnp.stack, columns)]

    def loop(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        goes_on, turn, carry = self.parts_of_a_loop(equation, inputs)
        turns = 0
        while (again := self._for_all(goes_on(carry))) != 0:
            if again is None or self._operations > _MOST_OPERATIONS:
                return self._compiled(equation, [*inputs[: len(inputs) - len(carry)], *carry])
            carry, turns = turn(carry), turns + 1
        self.longest_loop = max(self.longest_loop, turns)
        return carry

    def cond(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        branches, chosen = equation.params["branches"], self._for_all(inputs[0])
        if chosen is not None:
            return self.run(branches[chosen], inputs[1:])
        results = zip(*(self.run(branch, inputs[1:]) for branch in branches), strict=True)
        return [lax.select_n(inputs[0], *each) for each in results]

    def joined(self, array: Any, spec: PartitionSpec, axes: dict[str, int]) -> Any:
        named = axes_by_dimension(spec, array.ndim - len(axes), axes)
        apart = {*compat.unreduced_axes(spec), *(axis for names in named for axis in names)}
        if array.size and not self.mapped_axes and set(axes) - apart:
            copies = np.asarray(arguments.plain(array)).astype(np.complex128)
            first = copies[tuple(slice(None if axis in apart else 1) for axis in axes)]
            with np.errstate(all="ignore"):
                share = _ROUNDING_OF_COPIES * jnp.issubdtype(array.dtype, jnp.inexact)
                self.copies_differ |= bool((abs(copies - first) > share * abs(first).max()).any())
        return super().joined(array, spec, axes)

    def _for_all(self, value: Any) -> int | None:
        """None where the positions of a shard_map disagree."""
        least = most = jnp.asarray(value, np.int32)
        for axis in self.mapped_axes:
            least, most = lax.pmin(least, axis), lax.pmax(most, axis)
        try:
            return int(least) if int(least) == int(most) else None
        except jax.errors.ConcretizationTypeError:
            return None

    def _compiled(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        self.compiled_a_loop |= equation.params.get("length") != 0
        whole = OneDevice()
        whole.mapped_axes = self.mapped_axes
        return whole.apply(equation, inputs)
