"""Stands between the user's code and JAX's jit, pmap and shard_map."""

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

from jaxcomm.device.compat import internals, patches
from jaxcomm.engine import environment
from jaxcomm.verification.programs.live.calls import Target, Trace, spans_devices, target_of
from jaxcomm.verification.programs.live.observer import Observer

_NOT_THE_USERS = ("jax", "jaxlib", "jaxcomm")
_observer: Observer | None = None
# The stages of compiling ahead of time, each with what it comes from.
_stages: "weakref.WeakKeyDictionary[Any, Target]" = weakref.WeakKeyDictionary()
_transformed: set[str] = set()  # the user's jitted functions that were called under a transform


def install(observer: Observer) -> None:
    """A process has one observer: the first."""
    global _observer
    if _observer:
        return
    _observer = observer
    for module, name, transform in list(patches.transforms()):
        setattr(module, name, _observed_transform(name, transform))
    _observe_stages(observer)
    for primitive, body in (
        (patches.jit_primitive(), "jaxpr"),
        (jax.lax.scan_p, "jaxpr"),
        (jax.lax.while_p, "body_jaxpr"),
    ):
        _observe_primitive(observer, primitive, body)


def settings_for_virtual_devices() -> dict[str, str]:
    """None where the user has chosen their number, or other processes have a share of them."""
    chosen = getattr(jax.config, "jax_num_cpu_devices", -1) > 0 or internals.is_distributed()
    if not _observer or chosen or environment.sets_virtual_devices(os.environ):
        return {}
    return environment.with_virtual_devices(os.environ, _observer.settings.devices, False)


class _Observed:
    """It is the transformed function in every other respect."""

    def __init__(self, target: Target, fun: Any) -> None:
        functools.update_wrapper(self, target.function)
        self.__wrapped__, self._jaxcomm_target = fun, target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._jaxcomm_target
        if internals.runs_eagerly():
            return _observer.call(target, args, kwargs)  # type: ignore[union-attr]
        _transformed.add(target.name)
        return target.function(*args, **kwargs)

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
        _stages[traced] = self._ahead_of_time(traced, args, kwargs)
        return traced

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._jaxcomm_target
        lowered = target.function.lower(*args, **kwargs)
        traced = target.function.trace(*args, **kwargs) if target.is_jit else None
        _stages[lowered] = self._ahead_of_time(traced, args, kwargs)
        return lowered

    def _ahead_of_time(self, traced: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target:
        target = self._jaxcomm_target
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

    def wrapped(fun: Any, function: Any, options: dict[str, Any]) -> _Observed:
        kind_of_wrapper = _Observed if kind == "shard_map" else _ObservedWithStages
        return kind_of_wrapper(target_of(kind, fun, function, options), fun)

    return observed


def _observe_stages(observer: Observer) -> None:
    def passing_on(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def next_stage(stage: Any, /, *args: Any, **kwargs: Any) -> Any:
            made = method(stage, *args, **kwargs)
            if target := _stages.get(stage):
                _stages[made] = replace(target, variants={}, last=(None, None))
            return made

        return next_stage

    stages: Any = jax.stages
    call = stages.Compiled.__call__

    def call_observed(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (target := _stages.get(compiled)) is None or not internals.runs_eagerly():
            return call(compiled, *args, **kwargs)
        target.compiled = target.compiled or _Unobserved(compiled, call)
        return observer.call(target, args, kwargs)

    stages.Traced.lower = passing_on(stages.Traced.lower)
    stages.Lowered.compile = passing_on(stages.Lowered.compile)
    stages.Compiled.__call__ = call_observed


class _Unobserved:
    """An executable, which the user may still free."""

    def __init__(self, compiled: Any, call: Callable[..., Any]) -> None:
        self._compiled, self._call = weakref.ref(compiled), call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._compiled(), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled(), name)


def _observe_primitive(observer: Observer, primitive: Any, body: str) -> None:
    """Outside any jit, grad or vmap of a jitted function runs programs, and so does a loop."""
    run, is_loop = primitive.impl, primitive is not patches.jit_primitive()
    variants: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def run_observed(*args: Any, **params: Any) -> Any:
        name = primitive.name if is_loop else re.sub(r".*\(|\)", "", str(params.get("name")))
        is_the_users = spans_devices(args) if is_loop else name in _transformed
        if observer.is_busy or not is_the_users:
            return run(*args, **params)
        target = Target(
            name,
            lambda *inputs: primitive.bind(*inputs, **params),
            donates=any(params.get("donated_invars", ())),
            variants=variants.setdefault(params[body], {}),
        )
        return observer.call(target, args, {})

    primitive.impl = run_observed
