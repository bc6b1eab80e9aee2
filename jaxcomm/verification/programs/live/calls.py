"""A function that the user has transformed, and one call of it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxcomm.device import compat
from jaxcomm.device.compat import internals
from jaxcomm.verification.events import OUTSIDE_JIT
from jaxcomm.verification.programs.tracing import arguments, jaxprs

_STATIC, _NOT_YET = object(), object()


@dataclass(frozen=True)
class Trace:
    """The jaxpr of a jitted function, with the structure of its result."""

    jaxpr: internals.Jaxpr
    result: Any  # a treedef

    @classmethod
    def of(cls, traced: Any) -> "Trace":
        return cls(traced.jaxpr, jax.tree.structure(traced.out_info))


@dataclass(eq=False)
class Target:
    """A function returned by jit, pmap or shard_map, or its ahead-of-time executable."""

    name: str
    function: Any
    inner: Any = None  # the function that was transformed
    options: Mapping[str, Any] = field(default_factory=dict)  # of the transform
    is_jit: bool = False
    is_pmap: bool = False
    is_traced_at_each_call: bool = False  # as a shard_map outside jit is
    donates: bool = False
    lays_out_arguments: bool = False
    lays_out_results: bool = False
    static: tuple[Collection[int], Collection[str]] = ((), ())
    # If compiled ahead of time: the executable, its trace, and the static arguments.
    compiled: Any = None
    trace: Trace | None = None
    template: arguments.Call | None = None
    unobserved: Any = None  # runs a primitive directly, as `function` would re-enter the observer
    # The observer's variants, by call signature. `last` finds the latest without hashing.
    variants: dict[Any, Any] = field(default_factory=dict)
    last: tuple[Any, Any] = (None, None)

    @property
    def is_an_operation(self) -> bool:
        return self.name == OUTSIDE_JIT

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[arguments.Call, Any]:
        """Splits the arguments into the dynamic ones and the static ones."""
        numbers, names = self.static
        if self.compiled or not (numbers or names):
            return (args, kwargs), None
        fixed = {n % len(args) for n in numbers if -len(args) <= n < len(args)}
        dynamic = tuple(x for n, x in enumerate(args) if n not in fixed)
        template = tuple(x if n in fixed else _STATIC for n, x in enumerate(args))
        return (
            (dynamic, {name: x for name, x in kwargs.items() if name not in names}),
            (template, tuple((name, x) for name, x in kwargs.items() if name in names)),
        )


def target_of(kind: str, fun: Any, function: Any, options: Mapping[str, Any]) -> Target:
    """Describes a transformed function. `options` are the arguments given to the transform."""
    inner = fun
    while isinstance(fun, functools.partial) and not hasattr(fun, "__name__"):
        fun = fun.func
    given = {
        name: x for name, x in options.items() if x is not None and "Unspecified" not in repr(x)
    }
    numbers = _several(given.get("static_argnums", given.get("static_broadcasted_argnums", ())))
    names = _several(given.get("static_argnames", ()))
    if kind in ("jit", "pjit") and ("static_argnums" in given) != ("static_argnames" in given):
        for n, name in _either_way(function):
            numbers, names = (
                (numbers | {n}, names | {name})
                if {n, name} & (numbers | names)
                else (numbers, names)
            )
    return Target(
        str(getattr(fun, "__name__", type(fun).__name__)).strip("<>"),
        function,
        inner,
        dict(options),
        is_jit=kind in ("jit", "pjit"),
        is_pmap=kind == "pmap",
        is_traced_at_each_call=kind == "shard_map",
        donates=any(_several(given.get(f"donate_arg{each}", ())) for each in ("nums", "names")),
        lays_out_results="out_shardings" in given,
        lays_out_arguments="in_shardings" in given,
        static=(numbers, names),
    )


def _several(given: Any) -> frozenset[Any]:
    return frozenset(
        given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )


def _either_way(function: Any) -> list[tuple[int, str]]:
    """Returns the parameters that may be passed by position or by name."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [(n, p.name) for n, p in enumerate(parameters) if p.kind == p.POSITIONAL_OR_KEYWORD]


class Call:
    """The arguments of one call, as leaves."""

    def __init__(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs
        self.result: Any = _NOT_YET
        self.has_raised = False  # true if the user's code raised, rather than jaxcomm's

    def flatten(self) -> None:
        self._dynamic, self.static = self.target.split(self.args, self.kwargs)
        self._tree: Any
        self.leaves, self._tree = jax.tree_util.tree_flatten(self._dynamic)

    def signature(self) -> tuple[Any, ...]:
        """Returns a key that identifies the program. Every call needs one, so it must be quick."""
        try:
            types = [(leaf.aval, leaf.sharding) for leaf in self.leaves]
        except AttributeError:
            types = list(map(_type_of, self.leaves))
        return self._tree, tuple(types), self.static, internals.trace_context()

    @property
    def has_run(self) -> bool:
        return self.result is not _NOT_YET

    def run(self) -> Any:
        """Runs the user's call, unless it has run already."""
        if not self.has_run:
            target = self.target
            self.result = self._with_arguments(
                target.compiled or target.unobserved or target.function
            )
        return self.result

    def frozen(self, results: list[Any], tree: Any) -> Callable[[], "Call | None"]:
        """Keeps a call that has run, as it is now, whatever the script does to its containers.

        The returned function builds it again, or gives None if an array or its context is gone.
        """
        leaves = [x.copy() if type(x) is np.ndarray else x for x in self.leaves]
        target, context = self.target, internals.trace_context()
        unflatten = self.afresh(_as_given, as_compiled=False)

        def thawed() -> Call | None:
            gone = (compat.is_ref(x) or getattr(x, "is_deleted", bool)() for x in leaves + results)
            if any(gone) or context != internals.trace_context():
                return None
            call = Call(target, *unflatten(*leaves))
            call.flatten()
            call.result = jax.tree.unflatten(tree, results)
            return call

        return thawed

    def _with_arguments(self, function: Callable[..., Any]) -> Any:
        self.has_raised = True
        result = function(*self.args, **self.kwargs)
        self.has_raised = False
        return result

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        parts = zip(("args", "kwargs"), self._dynamic, strict=True)
        return tuple(root + path for root, part in parts for path in arguments.paths_in(part))

    @functools.cached_property
    def traced(self) -> Any:
        """Traces a jitted function. JAX reuses the trace for the call, so its Python runs once."""
        target = self.target
        is_cached = target.is_jit and not target.compiled
        return self._with_arguments(target.function.trace) if is_cached else None

    @functools.cached_property
    def trace(self) -> Trace | None:
        return self.target.trace or (self.traced and Trace.of(self.traced))

    @property
    def was_traced(self) -> bool:
        return bool(vars(self).get("trace"))

    def compiled(self) -> Any:
        """Returns the executable. Call it after the call has run, when JAX has it cached."""
        return self.target.compiled or (self.traced and self.traced.lower().compile())

    def shardings_in(self, compiled: Any) -> list[Any] | None:
        """Returns the sharding of each leaf, or None if the executable does not say."""
        with contextlib.suppress(AttributeError, ValueError):
            given = self._tree.flatten_up_to(compiled.input_shardings)
            # JAX 0.12.2 lowers an unreduced array to other arrays, and lists their shardings.
            return [None if isinstance(each, list) else each for each in given]
        return None

    @property
    def refs_of_its_closure(self) -> list[Any]:
        return list(filter(compat.is_ref, self.trace.jaxpr.consts)) if self.trace else []

    def seems_to_span_devices(self) -> bool:
        """Guesses, before there is a result, whether the call runs on several devices."""
        in_it = self.trace and jaxprs.holds(self.trace.jaxpr, "shard_map", "sharding_constraint")
        asked = self.target.lays_out_arguments or self.target.lays_out_results
        return bool(in_it or asked or spans_devices(self.leaves))

    def as_traced(self) -> Callable[..., Any] | None:
        """Returns a function of leaves that replays the trace, or None without a trace."""
        if (trace := self.trace) is None:
            return None
        replay = internals.as_function(trace.jaxpr)
        return lambda *leaves: jax.tree.unflatten(trace.result, replay(*leaves))

    def by_leaf(self, of_arguments: Any) -> list[Any]:
        """Expands an option such as in_axes, a prefix of the arguments, to their leaves."""
        args, kwargs = self._dynamic
        if isinstance(of_arguments, (tuple, list)):
            fixed = {n % len(self.args) for n in self.target.static[0]}
            of_arguments = tuple(x for n, x in enumerate(of_arguments) if n not in fixed)
        tree: Any
        prefix, tree = jax.tree.flatten((of_arguments, 0), is_leaf=lambda x: x is None)
        parts = zip(prefix, tree.flatten_up_to((args, kwargs)), strict=True)
        return [option for option, part in parts for _ in jax.tree.leaves(part)]

    def afresh(self, function: Any = None, as_compiled: bool = True) -> Callable[..., Any]:
        """Returns the user's function over leaves, without keeping this call's leaves alive."""
        tree, function = self._tree, function or self.target.function
        template, fixed = (as_compiled and self.target.template) or self.static or (None, ())

        def call(*leaves: Any) -> Any:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            rest = iter(args)
            args = (
                args if template is None else [next(rest) if x is _STATIC else x for x in template]
            )
            return function(*args, **kwargs, **dict(fixed))

        return call


def _as_given(*args: Any, **kwargs: Any) -> arguments.Call:
    return args, kwargs


def _type_of(leaf: Any) -> Any:
    if hasattr(leaf, "sharding"):
        return leaf.aval, leaf.sharding
    return (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray) else type(leaf)


def spans_devices(leaves: Iterable[Any]) -> bool:
    return any(len(leaf.sharding.device_set) > 1 for leaf in leaves if hasattr(leaf, "sharding"))
