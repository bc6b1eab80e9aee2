"""Keeps callbacks with side effects from running again each time that a program does."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxcomm.device.compat import primitives
from jaxcomm.device.compat.internals import Equation, Jaxpr
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.jaxprs import Site


class Callbacks:
    """One that returns something runs in the first run, and later runs get what it returned.

    The others run in the first sharded run only.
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
    """Devices call in no fixed order, so inside a shard_map calls are told by their arguments."""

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
