"""A user's function as a flat program of plain arrays, whose callbacks run only once."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxcomm.device.compat import internals, primitives
from jaxcomm.device.compat.internals import Equation, Jaxpr
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.jaxprs import Site
from jaxcomm.verification.programs.tracing.layout import Layout


class Callbacks:
    """Runs each callback once. Later runs get the results that an io_callback first returned.

    Callbacks without results run in the first sharded run only.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._recordings: list[_Recording] = []
        self.loud = jaxprs.rewritten(jaxpr, self._recorded)
        self.quiet = without_effects(self.loud)

    @property
    def are_replayed(self) -> bool:
        return bool(self._recordings)

    def rewind(self) -> None:
        for recording in self._recordings:
            recording.rewind()

    def _recorded(self, site: Site) -> list[Equation]:
        params = site.equation.params
        if site.name != "io_callback" or not site.equation.outvars:
            return [site.equation]
        self._recordings.append(_Recording(params["callback"], not site.within(*primitives.MANUAL)))
        return [site.equation.replace(params=params | {"callback": self._recordings[-1]})]


def without_effects(jaxpr: Jaxpr) -> Jaxpr:
    def kept(site: Site) -> list[Equation]:
        only_effects = site.name in (*primitives.CALLBACKS, "inspect_sharding")
        return [] if only_effects and not site.equation.outvars else [site.equation]

    return jaxprs.rewritten(jaxpr, kept)


class _Recording:
    """Replays a callback's results. In a shard_map, calls have no order and match by arguments."""

    def __init__(self, callback: Callable[..., Any], in_order: bool) -> None:
        self._callback, self._in_order = callback, in_order
        self._calls: list[tuple[Any, list[Any]]] = []
        self._next, self._complete, self._lock = 0, False, threading.Lock()

    def rewind(self) -> None:
        self._next, self._complete = 0, bool(self._calls)

    def __call__(self, *arguments: Any) -> list[Any]:
        given = np.concatenate([[], *(np.ravel(each).astype(complex) for each in arguments)])
        with self._lock, np.errstate(all="ignore"):
            if self._in_order:
                chosen, self._next = self._next, self._next + 1
                is_new = chosen >= len(self._calls)
            else:
                gaps = [np.nansum(abs(given - earlier)) for earlier, _ in self._calls]
                chosen, is_new = int(np.argmin(gaps or [0])), all(gaps)
            if is_new and not self._complete:
                self._calls.append((given, list(map(np.array, self._callback(*arguments)))))
                chosen = len(self._calls) - 1
            return self._calls[min(chosen, len(self._calls) - 1)][1]


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function with its inputs on the host, so the user's own arrays are never donated."""

    jaxpr: Jaxpr  # it has no side effect, and may run any number of times
    inputs: list[Any]
    input_names: tuple[str, ...]
    names: tuple[str, ...]  # of its outputs: the result's leaves, then state updated in place
    layout: Layout
    callbacks: Callbacks

    @functools.cached_property
    def is_manual(self) -> bool:
        """A program is manual if it contains a shard_map or a pmap."""
        return jaxprs.holds(self.jaxpr, *primitives.MANUAL)

    def with_jaxpr(self, jaxpr: Jaxpr) -> "Program":
        return self if jaxpr is self.jaxpr else replace(self, jaxpr=jaxpr)

    def on_host(self) -> list[Any]:
        """Rewinds the callbacks, and returns the inputs for one run."""
        self.callbacks.rewind()
        return self.inputs

    def placed(self) -> list[Any]:
        """Rewinds the callbacks, and returns the inputs on their devices."""
        return placed(self.on_host(), self.layout)

    def lower(self, placed: Sequence[Any]) -> jax.stages.Lowered:
        """Lowers the same jaxpr as the reference uses, as a second trace could differ."""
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
        """Returns the inputs that an inner jit donates, as JAX honours only the outer jit's."""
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
