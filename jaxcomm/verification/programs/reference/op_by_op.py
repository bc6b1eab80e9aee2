"""Evaluates a program one operation at a time, so the compiler never sees two together."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxcomm.core import replicas
from jaxcomm.device import compat, oracles
from jaxcomm.device.compat import internals, primitives
from jaxcomm.device.compat.internals import Equation, Jaxpr
from jaxcomm.verification.programs.reference.interpreter import (
    OneDevice,
    axes_by_dimension,
    needs_real_branches,
)
from jaxcomm.verification.programs.tracing import arguments, jaxprs

# Beyond this many operations, which take some seconds, what is left of a loop is compiled.
_MOST_OPERATIONS = 50_000
_LEAST_BYTES_ALLOWED = 1 << 30


def fits_in_memory(jaxpr: Jaxpr) -> bool:
    """Returns whether the largest intermediate fits. A compiler may fuse it away; this cannot."""
    at_hand = sum(map(jaxprs.bytes_of, (*jaxpr.in_avals, *jaxpr.out_avals)))
    largest = max(map(jaxprs.bytes_of, jaxprs.types_in(jaxpr)), default=0)
    return largest <= max(_LEAST_BYTES_ALLOWED, at_hand)


class OpByOp(OneDevice):
    """An op-by-op interpreter. It calls `on_operation` as a heartbeat, and caches in `kernels`."""

    def __init__(self, on_operation: Callable[[], None], kernels: dict[Hashable, Any]) -> None:
        self._on_operation, self._operations = on_operation, 0
        self._kernels = kernels
        self.compiled_a_loop = False
        self.longest_loop = 0
        self.replicas_differ = False  # where a shard_map's out_specs say that they are equal
        self.saw_all_replicas = True

    def compute(self, equation: Equation, inputs: list[Any], **changes: Any) -> list[Any]:
        self._operations += 1
        self._on_operation()
        operation = functools.partial(super().compute, equation)
        if equation.primitive.name in primitives.CALLBACKS:
            return operation(inputs)
        if (key := self._key(equation)) not in self._kernels:
            self._kernels[key] = compat.quick_jit(operation)
        return list(self._kernels[key](inputs))

    def _key(self, equation: Equation) -> Hashable:
        """Returns a key that is equal for equations that can share compiled code."""
        shapes = tuple(getattr(each.aval, "shape", None) for each in equation.outvars)
        types = tuple(getattr(each.aval, "dtype", None) for each in equation.invars)
        key = (equation.primitive, tuple(equation.params.items()), shapes, types, self.mapped_axes)
        try:
            hash(key)
        except TypeError:
            return id(equation)
        return key

    def scan(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        if not length or self._operations + length * len(jaxprs.sites(body)) > _MOST_OPERATIONS:
            return self._compiled(equation, inputs)
        constants, carried = internals.scan_counts(equation)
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
        if needs_real_branches(equation):
            return self._compiled(equation, inputs)
        results = zip(*(self.run(branch, inputs[1:]) for branch in branches), strict=True)
        return [lax.select_n(inputs[0], *each) for each in results]

    def joined(self, array: Any, spec: PartitionSpec, axes: dict[str, int]) -> Any:
        named = axes_by_dimension(spec, array.ndim - len(axes), axes)
        apart = {*compat.unreduced_axes(spec), *(axis for names in named for axis in names)}
        if self.mapped_axes:
            self.saw_all_replicas = False  # the outer vmap hides the values
        elif array.size and set(axes) - apart:
            values = np.asarray(arguments.plain(array))
            first = values[tuple(slice(None if axis in apart else 1) for axis in axes)]
            first = np.broadcast_to(first, values.shape)
            self.replicas_differ |= not oracles.agree(values, first, replicas.LAST_BITS)
        return super().joined(array, spec, axes)

    def _for_all(self, value: Any) -> int | None:
        """Returns the value that all emulated devices have, or None if they disagree."""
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
