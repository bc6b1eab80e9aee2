"""Keeps track of a chain, whose steps may hold other steps and need not be linear."""

import copy
import math
from collections.abc import Callable, Sequence

from jaxcomm.sweep.generator.builder import WEIGHT_LIMIT, Builder, Choices, Unfit
from jaxcomm.sweep.generator.dtypes import DType
from jaxcomm.sweep.generator.program import Function, Shape

Step = Callable[["ChainBuilder"], None]


class ChainBuilder(Builder):
    """A chain under construction. Its `gain` is an absolute bound on both values and weights."""

    highest_rank = 7

    def __init__(
        self, choices: Choices, mesh: dict[str, int], shape: Shape, gradient: bool, type_: DType
    ) -> None:
        super().__init__(choices, mesh, shape, gradient)
        self.type, self.x64 = type_, type_.is_wide
        self.gain = WEIGHT_LIMIT
        self.degree = 1  # of x and of each weight, as a polynomial
        self.menu: Sequence[Step] = ()
        self.depth = 0
        self.is_mapped = False  # by vmap or shard_map, so that no step may name the mesh
        self._functions = 0

    @property
    def is_exact(self) -> bool:
        """An entry of a gradient is at most the weighted result's sum, times the degree."""
        weight = WEIGHT_LIMIT * math.prod(self.shape) * self.degree if self.gradient else 1
        return self.gain * weight <= self.type.largest

    def extended(self, odds: Sequence[Sequence[bool]]) -> "ChainBuilder":
        """Returns a builder with up to one more step for each entry of `odds`."""
        builder, choices, scope = self, self.choices, self.choices.scope
        for slot, chances in enumerate(odds):
            if choices.pick(f"step {slot}", chances):
                step, attempt = choices.pick(f"operation {slot}", self.menu), builder._copy()
                choices.scope = f"{scope}step {slot}: "
                try:
                    step(attempt)
                    builder = attempt
                except Unfit:
                    pass
                choices.scope = scope
        return builder

    def inner(self, shape: Shape, is_mapped: bool = False) -> "ChainBuilder":
        """Returns a builder for the steps of a function that takes this value or a part of it."""
        self.require(self.depth < 2)
        inner = self._copy()
        inner.shape, inner.steps, inner.depth = shape, [], self.depth + 1
        inner.is_mapped |= is_mapped
        return inner

    def adopt(self, inner: "ChainBuilder", name: str, *parameters: str) -> Function:
        """Returns the inner builder's function, and takes over the arguments that it has added."""
        self.arguments, self._functions = inner.arguments, inner._functions + 1
        return Function(f"{name}{self._functions}", tuple(inner.steps), ("x", *parameters))

    def become(self, inner: "ChainBuilder") -> None:
        """Takes over the inner builder's type and bounds, as the value is now its results."""
        self.type, self.gain, self.degree = inner.type, inner.gain, inner.degree
        self.distinct = inner.distinct

    def convert(self, type_: DType, largest: int | None = None) -> str:
        """Returns an expression for x in that type, modulo 13 if x could exceed `largest`."""
        self.require(not self.gradient)
        largest, code = min(largest or type_.largest, type_.largest), "x"
        if self.gain > largest:
            self.gain, self.distinct = 12, False
            # A prime, so that all bits count. It uses integers, since a GPU's division may round.
            whole = "np.int64" if self.type.is_wide else "np.int32"
            code = f"(x.astype({whole}) % 13)"
        elif type_ == self.type:
            return code
        self.type = type_
        return f"{code}.astype({type_})"

    def _copy(self) -> "ChainBuilder":
        other = copy.copy(self)
        other.arguments, other.steps = list(self.arguments), list(self.steps)
        return other
