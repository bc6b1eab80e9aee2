"""A user's function as a flat program of plain arrays."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxcomm.device.compat import internals, primitives
from jaxcomm.device.compat.internals import Jaxpr
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.callbacks import Callbacks
from jaxcomm.verification.programs.tracing.layout import Layout


@dataclass(frozen=True, eq=False)
class Program:
    """Its inputs are copies on the host, so the user's own arrays are never donated."""

    jaxpr: Jaxpr  # it has no side effect, and may run any number of times
    inputs: list[Any]
    input_names: tuple[str, ...]
    names: tuple[str, ...]  # of its outputs: the result's leaves, then state updated in place
    layout: Layout
    callbacks: Callbacks

    @functools.cached_property
    def is_manual(self) -> bool:
        """Whether the user has written what each device does."""
        return jaxprs.holds(self.jaxpr, *primitives.MANUAL)

    def with_jaxpr(self, jaxpr: Jaxpr) -> "Program":
        return self if jaxpr is self.jaxpr else replace(self, jaxpr=jaxpr)

    def on_host(self) -> list[Any]:
        """The inputs for one run."""
        self.callbacks.rewind()
        return self.inputs

    def placed(self) -> list[Any]:
        """Likewise, laid out as asked."""
        return placed(self.on_host(), self.layout)

    def lower(self, placed: Sequence[Any]) -> jax.stages.Lowered:
        """From the same trace as the reference, as a function may differ from call to call."""
        return self.lower_variant(
            internals.as_function(self.jaxpr),
            placed,
            out_shardings=list(self.layout.outputs),
            donate_argnums=self._donated(),
        )

    def lower_variant(
        self, function: Callable[..., Any], placed: Sequence[Any], **options: Any
    ) -> jax.stages.Lowered:
        with self.layout.context(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a jit around pmap, and of unused donations
            return jax.jit(function, **options).lower(*placed)

    def _donated(self) -> tuple[int, ...]:
        """JAX ignores what an inner jit donates, so the outer one has to."""
        jaxpr = self.jaxpr.jaxpr
        donated = {
            id(variable)
            for equation in jaxpr.eqns
            for variable, gives in zip(
                equation.invars, equation.params.get("donated_invars", ()), strict=False
            )
            if gives
        }
        return tuple(n for n, variable in enumerate(jaxpr.invars) if id(variable) in donated)


def placed(inputs: Sequence[Any], layout: Layout) -> list[Any]:
    return [
        value if sharding is None or not isinstance(value, np.ndarray)
        # On a CPU, device_put may share the host's memory, which donation would overwrite.
        else jax.device_put(value.copy(), sharding)
        for value, sharding in zip(inputs, layout.inputs, strict=True)
    ]  # fmt: skip
