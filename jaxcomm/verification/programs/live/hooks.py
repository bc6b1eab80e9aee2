"""Intercepts the user's calls of JAX's jit, pmap and shard_map."""

import contextlib
import functools
import inspect
import operator
import os
import re
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from jaxcomm.device.compat import internals, patches, primitives
from jaxcomm.engine import environment
from jaxcomm.verification.events import OUTSIDE_JIT
from jaxcomm.verification.programs.live.calls import Target, Trace, spans_devices, target_of
from jaxcomm.verification.programs.live.observer import Observer

_NOT_THE_USERS = ("jax", "jaxlib", "jaxcomm")
_LOST = (AttributeError, ImportError, KeyError)
_observer: Observer = None  # type: ignore[assignment]
# Maps each ahead-of-time stage (traced, lowered, compiled) to the function that it comes from.
_stages: "weakref.WeakKeyDictionary[Any, Target]" = weakref.WeakKeyDictionary()


def install(observer: Observer) -> None:
    """Patches JAX to report to the observer. Only the first call in a process has an effect."""
    global _observer
    if _observer:
        return
    _observer = observer
    # The self-test reports any of these patches that fails.
    with contextlib.suppress(*_LOST):
        patches.wrap_transforms(_observed_transform)
    with contextlib.suppress(*_LOST):
        patches.wrap_stages(_passing_on, _observed_executable)
    for name in ("jit", "scan", "while"):
        with contextlib.suppress(*_LOST):
            patches.wrap_primitive(name, _observed_primitive)
    with contextlib.suppress(*_LOST):
        patches.wrap_dispatch(_observed_operation)


def unobserved() -> contextlib.AbstractContextManager[None]:
    return _observer.looking_away() if _observer else contextlib.nullcontext()


def settings_for_virtual_devices() -> dict[str, str]:
    """Returns the variables for virtual devices; none if the user chose or JAX is distributed."""
    chosen = getattr(jax.config, "jax_num_cpu_devices", -1) > 0 or internals.is_distributed()
    if not _observer or chosen or environment.sets_virtual_devices(os.environ):
        return {}
    return environment.with_virtual_devices(os.environ, _observer.settings.devices, False)


class _Observed:
    """Passes calls to the observer, and otherwise behaves like the transformed function."""

    def __init__(self, target: Target, fun: Any) -> None:
        functools.update_wrapper(self, target.function)
        self.__wrapped__, self._jaxcomm_target = fun, target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _observer.call(self._jaxcomm_target, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_jaxcomm_target").function, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return repr(self._jaxcomm_target.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._jaxcomm_target.function], 0)

    def __copy__(self) -> "_Observed":
        return self

    def __deepcopy__(self, memo: object) -> "_Observed":
        return self


class _ObservedWithStages(_Observed):
    def __init__(self, target: Target, fun: Any) -> None:
        super().__init__(target, fun)
        for name in ("trace", "lower"):
            vars(self).pop(name, None)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._jaxcomm_target
        traced = target.function.trace(*args, **kwargs)
        with _observer.guard(target.name):
            _stages[traced] = self._ahead_of_time(traced, args, kwargs)
        return traced

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._jaxcomm_target
        lowered = target.function.lower(*args, **kwargs)
        with _observer.guard(target.name):
            traced = target.function.trace(*args, **kwargs) if target.is_jit else None
            _stages[lowered] = self._ahead_of_time(traced, args, kwargs)
        return lowered

    def _ahead_of_time(self, traced: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target:
        target = self._jaxcomm_target
        _observer.lowers(target, args, kwargs)
        trace = Trace.of(traced) if target.is_jit else None
        return replace(target, trace=trace, template=target.split(args, kwargs)[1])


def _observed_transform(kind: str, transform: Any) -> Callable[..., Any]:
    signature = inspect.signature(transform)

    @functools.wraps(transform)
    def observed(*args: Any, **kwargs: Any) -> Any:
        function = transform(*args, **kwargs)
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
            return function
        options = dict(signature.bind_partial(*args, **kwargs).arguments)
        fun = options.pop(next(iter(signature.parameters)), None)
        if fun is None:  # it is used as a decorator with options
            return functools.wraps(function)(lambda fun: wrapped(fun, function(fun), options))
        return wrapped(fun, function, options)

    def wrapped(fun: Any, function: Any, options: dict[str, Any]) -> Any:
        kind_of_wrapper = _Observed if kind == "shard_map" else _ObservedWithStages
        with _observer.guard(kind):
            return kind_of_wrapper(target_of(kind, fun, function, options), fun)
        return function

    return observed


def _passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def next_stage(stage: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = method(stage, *args, **kwargs)
        if target := _stages.get(stage):
            _stages[made] = replace(target, variants={}, last=(None, None))
        return made

    return next_stage


def _observed_executable(call: Callable[..., Any]) -> Callable[..., Any]:
    def call_observed(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (target := _stages.get(compiled)) is None:
            return call(compiled, *args, **kwargs)
        target.compiled = target.compiled or _Unobserved(compiled, call)
        return _observer.call(target, args, kwargs)

    return call_observed


class _Unobserved:
    """Calls an executable directly, through a weak reference so that the user can still free it."""

    def __init__(self, compiled: Any, call: Callable[..., Any]) -> None:
        self._compiled, self._call = weakref.ref(compiled), call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._compiled(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled(), name)


def _observed_primitive(primitive: Any) -> Callable[..., Any]:
    """Wraps a primitive to see what runs outside jit: loops, and grad or vmap of a jit."""
    run, is_loop = primitive.impl, primitive.name in primitives.HOLDERS

    def run_observed(*args: Any, **params: Any) -> Any:
        name = primitive.name if is_loop else re.sub(r".*\(|\)", "", str(params.get("name")))
        is_the_users = spans_devices(args) if is_loop else name in _observer.transformed
        target = None
        if is_the_users and not _observer.skips(name):
            with _observer.guard(name):
                target = Target(
                    name,
                    lambda *inputs: primitive.bind(*inputs, **params),
                    donates=any(params.get("donated_invars", ())),
                    variants=_variants_of(params.get("body_jaxpr") or params["jaxpr"]),
                    unobserved=lambda *inputs: run(*inputs, **params),
                )
        return _observer.call(target, args, {}) if target else run(*args, **params)

    return run_observed


@functools.lru_cache(256)
def _variants_of(jaxpr: internals.Jaxpr) -> dict[Any, Any]:
    """A variant refers to its jaxpr, so a weak dictionary would never let go of it."""
    return {}


def _observed_operation(
    run: Callable[..., Any], args: tuple[Any, ...], params: dict[str, Any]
) -> tuple[Any, bool]:
    """Sees one of JAX's own programs, such as `x + y`. Also returns whether to see it again.

    Those that span processes are left out, as one process may run them by itself.
    """
    target = None
    if not _observer.skips(OUTSIDE_JIT) and spans_devices(args):
        with _observer.guard(OUTSIDE_JIT):
            if all(getattr(each, "is_fully_addressable", True) for each in args):
                jaxpr = params["jaxpr"]
                target = Target(
                    OUTSIDE_JIT,
                    internals.as_function(jaxpr),
                    donates=any(params["donated_invars"]),
                    lays_out_results=True,
                    trace=Trace(jaxpr, jax.tree.structure([0] * len(jaxpr.out_avals))),
                    variants=_variants_of(jaxpr),
                    unobserved=run,
                )
    if not target:
        return run(*args), False
    return _observer.call(target, args, {}), _observer.wants_more(target)
