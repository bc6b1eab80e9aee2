"""A function that the user has transformed, and one call of it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr, tree_flatten_with_path

from jaxcomm.device import compat
from jaxcomm.device.compat import internals
from jaxcomm.verification.programs.tracing import arguments, jaxprs

_STATIC, _NOT_YET = object(), object()


@dataclass(frozen=True)
class Trace:
    """What a jitted function was traced as."""

    jaxpr: internals.Jaxpr
    result: Any  # its tree's structure

    @classmethod
    def of(cls, traced: Any) -> "Trace":
        return cls(traced.jaxpr, jax.tree.structure(traced.out_info))


@dataclass(eq=False)
class Target:
    """What jit, pmap or shard_map has returned, or what was compiled of that ahead of time."""

    name: str
    function: Any
    is_jit: bool = False
    is_pmap: bool = False
    donates: bool = False
    lays_out_arguments: bool = False
    lays_out_results: bool = False
    static: tuple[Collection[int], Collection[str]] = ((), ())
    # Ahead of time: the executable, its trace, and the arguments less their dynamic values.
    compiled: Any = None
    trace: Trace | None = None
    template: arguments.Call | None = None
    unobserved: Any = None  # runs a primitive, whose `function` would come back to the observer
    # The observer's, by the signatures of its calls. The last is found without hashing it.
    variants: dict[Any, Any] = field(default_factory=dict)
    last: tuple[Any, Any] = (None, None)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[arguments.Call, Any]:
        """The dynamic arguments, and the static ones."""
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
    """`options` are those that the transform of that `kind` was given."""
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
        is_jit=kind in ("jit", "pjit"),
        is_pmap=kind == "pmap",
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
    """The parameters that may be passed by position or by name."""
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
        self.has_raised = False  # the user's own code has, and not jaxcomm's

    def flatten(self) -> None:
        self._dynamic, self._static = self.target.split(self.args, self.kwargs)
        self._tree: Any
        self.leaves, self._tree = jax.tree_util.tree_flatten(self._dynamic)

    def signature(self) -> tuple[Any, ...]:
        """Equal for calls of one program. It is made for every call, so it has to be quick."""
        try:
            types = [(leaf.aval, leaf.sharding) for leaf in self.leaves]
        except AttributeError:
            types = list(map(_type_of, self.leaves))
        return self._tree, tuple(types), self._static, internals.trace_context()

    def run(self) -> Any:
        """Runs the user's call, unless it has run already."""
        if self.result is _NOT_YET:
            target = self.target
            self.result = self._with_arguments(
                target.compiled or target.unobserved or target.function
            )
        return self.result

    def _with_arguments(self, function: Callable[..., Any]) -> Any:
        self.has_raised = True
        result = function(*self.args, **self.kwargs)
        self.has_raised = False
        return result

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        paths = (path for path, _ in tree_flatten_with_path(self._dynamic)[0])
        return tuple(("args", "kwargs")[path[0].idx] + keystr(path[1:]) for path in paths)

    @functools.cached_property
    def traced(self) -> Any:
        """JAX keeps a jitted function's trace for the call itself, so its Python code runs once."""
        target = self.target
        is_cached = target.is_jit and not target.compiled
        return self._with_arguments(target.function.trace) if is_cached else None

    @functools.cached_property
    def trace(self) -> Trace | None:
        return self.target.trace or (self.traced and Trace.of(self.traced))

    def compiled(self) -> Any:
        """After the call, when JAX has it at hand."""
        return self.target.compiled or (self.traced and self.traced.lower().compile())

    def shardings_in(self, compiled: Any) -> list[Any] | None:
        """Of the leaves, where the executable tells them."""
        with contextlib.suppress(AttributeError, ValueError):
            return list(self._tree.flatten_up_to(compiled.input_shardings))
        return None

    @property
    def refs_of_its_closure(self) -> list[Any]:
        return list(filter(compat.is_ref, self.trace.jaxpr.consts)) if self.trace else []

    def seems_to_span_devices(self) -> bool:
        """Before it has a result."""
        in_it = self.trace and jaxprs.holds(self.trace.jaxpr, "shard_map", "sharding_constraint")
        asked = self.target.lays_out_arguments or self.target.lays_out_results
        return bool(in_it or asked or spans_devices(self.leaves))

    def as_traced(self) -> Callable[..., Any] | None:
        """Over leaves, like `afresh`."""
        if (trace := self.trace) is None:
            return None
        replay = internals.as_function(trace.jaxpr)
        return lambda *leaves: jax.tree.unflatten(trace.result, replay(*leaves))

    def afresh(self) -> Callable[..., Any]:
        """The function itself over other leaves. It holds on to none of these."""
        tree, function = self._tree, self.target.function
        template, fixed = self.target.template or self._static or (None, ())

        def call(*leaves: Any) -> Any:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            rest = iter(args)
            args = (
                args if template is None else [next(rest) if x is _STATIC else x for x in template]
            )
            return function(*args, **kwargs, **dict(fixed))

        return call


def _type_of(leaf: Any) -> Any:
    if hasattr(leaf, "sharding"):
        return leaf.aval, leaf.sharding
    return (leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray) else type(leaf)


def spans_devices(leaves: Iterable[Any]) -> bool:
    return any(len(leaf.sharding.device_set) > 1 for leaf in leaves if hasattr(leaf, "sharding"))


def bytes_of(leaves: Iterable[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in leaves if hasattr(x, "dtype"))


def own_copy(leaf: Any) -> Any:
    """As an array that NumPy can read, on the leaf's devices."""
    leaf = arguments.plain(leaf)
    return compat.own_copy(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf)


def snapshot(leaf: Any) -> Any:
    """The same kind of value, which the call can neither donate nor change."""
    if not isinstance(leaf, jax.Array) and not compat.is_ref(leaf):
        return leaf
    return arguments.like(leaf, arguments.on_host(own_copy(leaf)))
