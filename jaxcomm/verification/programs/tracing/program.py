"""A user's function as a flat program of plain arrays, whose callbacks run only once."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxcomm.device.compat import JaxDevice, internals, primitives
from jaxcomm.device.compat.internals import Equation, Jaxpr
from jaxcomm.verification.programs import reading
from jaxcomm.verification.programs.storage import Stored
from jaxcomm.verification.programs.team import ALONE, Team
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.arguments import NUMBERS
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
    team: Team = ALONE

    @property
    def is_whole(self) -> bool:
        """Tells whether this process holds all of every input."""
        return not any(isinstance(each, Stored) and each.sharding for each in self.inputs)

    @functools.cached_property
    def devices(self) -> tuple[JaxDevice, ...]:
        """Returns the devices that the layout names, or else all that the team has."""
        named, members = self.layout.devices, self.team.members or [jax.process_index()]
        own = [each for each in jax.devices() if each.process_index in members]
        return tuple([each for each in own if each in named] or own)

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
        return list(map(_placed, self.on_host(), self.layout.inputs))

    def lower(self) -> jax.stages.Lowered:
        """Lowers the same jaxpr as the reference uses, as a second trace could differ."""
        return self.lower_variant(
            internals.as_function(self.jaxpr),
            out_shardings=list(self.layout.outputs),
            donate_argnums=self.donated(),
        )

    def lower_variant(self, function: Callable[..., Any], **options: Any) -> jax.stages.Lowered:
        with self.layout.context(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a jit around pmap, and of unused donations
            return jax.jit(function, **options).lower(*shapes_of(self.inputs, self.layout))

    def donated(self) -> tuple[int, ...]:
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


def shapes_of(inputs: Sequence[Any], layout: Layout) -> list[Any]:
    """Returns what stands for the inputs while a function is traced."""
    return [
        value
        if type(value) in NUMBERS
        else jax.ShapeDtypeStruct(
            value.shape, jax.dtypes.canonicalize_dtype(value.dtype), sharding=sharding
        )
        for value, sharding in zip(inputs, layout.inputs, strict=True)
    ]


def _placed(value: Any, sharding: Any) -> Any:
    if type(value) in NUMBERS:
        return value
    if sharding is None:
        return np.array(value)
    if isinstance(value, Stored) and value.sharding not in (None, sharding):
        return jax.device_put(reading.on_devices(value, value.sharding), sharding)
    return reading.on_devices(value, sharding)
