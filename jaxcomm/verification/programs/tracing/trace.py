"""Traces a user's function into a program whose outputs include its in-place updates."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxcomm.core.errors import UsageError, call_users, optional
from jaxcomm.device import compat
from jaxcomm.device.compat import internals
from jaxcomm.device.compat.internals import Jaxpr
from jaxcomm.verification.programs import reading, storage
from jaxcomm.verification.programs.tracing import arguments, jaxprs, layout
from jaxcomm.verification.programs.tracing.arguments import (
    NUMBERS,
    Arguments,
    named_leaves,
    state_of,
)
from jaxcomm.verification.programs.tracing.layout import Layout
from jaxcomm.verification.programs.tracing.program import Callbacks, Program, shapes_of


@dataclass(frozen=True)
class VerifyRequest:
    """The function, arguments and options that the user gave."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    mesh: Mesh | Mapping[str, int] | None = None
    in_shardings: Any = None
    out_shardings: Any = None
    expected: Callable[..., Any] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    mesh_dependent: bool = False  # on purpose
    owns_args: bool = False  # nobody else will change or donate them
    copies: Sequence[Any] | None = None  # of the arguments' leaves, which may since be donated


class FlatFunction:
    """The function over plain arrays. Each call gets fresh copies of the user's objects."""

    def __init__(self, fn: Callable[..., Any], given: Arguments, traces_numbers: bool) -> None:
        self._fn, self.arguments = fn, given
        self.slots = [
            n
            for n, leaf in enumerate(given.leaves)
            if arguments.is_array(leaf) or (traces_numbers and type(leaf) in NUMBERS)
        ]
        self.input_names = tuple(given.names[n] for n in self.slots)
        # From the last trace: output names, the result's tree, and which of its leaves are outputs.
        self.names: list[str] = []
        self.result: Any = None
        self.returned: list[int] = []

    def trace(self, inputs: Sequence[Any], laid_out: Layout, variant: str = "") -> Jaxpr:
        """Traces the function. Each `variant` name gets its own entries in JAX's trace caches."""
        axis_env = [(variant, 1)] if variant else None
        shapes = shapes_of(inputs, laid_out)
        with laid_out.context():
            # A new function each time, as JAX would remember what the last one was given.
            jaxpr = jax.make_jaxpr(lambda *xs: self._call(xs), axis_env=axis_env)(*shapes)
            if any(map(compat.is_ref, jaxpr.consts)):
                own = jax.make_jaxpr(lambda *xs: self._with_own_refs(jaxpr, xs), axis_env=axis_env)
                jaxpr = own(*shapes)
            return internals.without_refs(jaxpr, jaxprs.holds(jaxpr, "new_ref", "empty_ref"))

    def _call(self, inputs: Sequence[Any]) -> list[Any]:
        leaves = list(self.arguments.leaves)
        for slot, value in zip(self.slots, inputs, strict=True):
            leaves[slot] = arguments.like(leaves[slot], value)
        args, kwargs = self.arguments.rebuilt(leaves)
        before = dict(_state_of(args, kwargs))
        result = call_users(self._fn, *args, **kwargs)
        self.result = jax.tree.map(lambda _: 0, result)
        outputs, self.returned = [], []
        named = zip(arguments.paths_in(result), jax.tree.leaves(result), strict=True)
        for n, (path, item) in enumerate(named):
            found = comparable_leaves(item, f"result{path}")
            outputs += found
            self.returned += [n] * len(found)
        seen = {id(leaf) for _, leaf in outputs}
        for name, leaf in _state_of(args, kwargs):
            updated = leaf is not before.get(name) or compat.is_ref(leaf)
            if updated and arguments.is_array(leaf) and id(leaf) not in seen:
                seen.add(id(leaf))
                outputs.append((f"{name} (updated in place)", leaf))
        self.names = [name for name, _ in outputs]
        return [arguments.plain(leaf) for _, leaf in outputs]

    def _with_own_refs(self, jaxpr: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        """Runs the jaxpr on copies of the Refs in its closure, and returns their values too."""
        with jax.ensure_compile_time_eval():
            values = [each[...] if compat.is_ref(each) else None for each in jaxpr.consts]
        pairs = zip(jaxpr.consts, values, strict=True)
        consts = [each if value is None else compat.new_ref(value) for each, value in pairs]
        refs = list(filter(compat.is_ref, consts))
        self.names += [f"Ref {n} of its closure (updated in place)" for n in range(len(refs))]
        outputs = internals.as_function(internals.with_parts(jaxpr, consts=consts))(*inputs)
        return [*outputs, *map(arguments.plain, refs)]


def comparable_leaves(tree: Any, root: str) -> list[tuple[str, Any]]:
    """Returns the arrays and numbers in a tree. Equinox models also hold functions and names."""
    leaves = named_leaves(tree, root)
    return [(name, x) for name, x in leaves if arguments.is_array(x) or isinstance(x, NUMBERS)]


def _state_of(args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    return itertools.chain(state_of(args, "args"), state_of(kwargs, "kwargs"))


def trace(request: VerifyRequest) -> tuple[Program, FlatFunction]:
    """Traces the function in the first way that it accepts, or else raises its first error."""
    given = Arguments(request.args, request.kwargs)
    mesh = layout.mesh_for(
        request.mesh, (request.in_shardings, request.out_shardings), given.leaves
    )
    specs = request.in_shardings
    if len(request.args) == 1 and not (isinstance(specs, (tuple, list)) and len(specs) == 1):
        specs = (specs,)  # as jax.jit allows
    asked = given.by_leaf(layout.shardings_of("in_shardings", specs, request.args, mesh))
    # A Python number may be a size or a switch, which no traced value can be.
    has_numbers = any(type(leaf) in NUMBERS for leaf in given.leaves)
    errors: list[Exception] = []
    size = storage.bytes_in(filter(arguments.is_array, given.leaves))

    @functools.cache
    def copy_of(slot: int) -> Any:
        if request.copies is not None:
            return request.copies[slot]
        leaf = given.leaves[slot]
        return (
            leaf if request.owns_args and type(leaf) is np.ndarray else reading.snapshot(leaf, size)
        )

    for way, traces_numbers in itertools.product(_ways(mesh), (True, False)[: 1 + has_numbers]):
        function = FlatFunction(request.fn, given, traces_numbers)
        inputs = [copy_of(n) for n in function.slots]
        own = (asked[n] or _own_sharding(given.leaves[n], mesh) for n in function.slots)
        laid_out = Layout(mesh, tuple(own))
        with optional(errors.append):
            jaxpr = function.trace(inputs, way(laid_out))
            if (way is _left_to_the_function) == any(s.is_pmap for s in jaxprs.sites(jaxpr)):
                break
    else:
        raise errors[0]
    if not any(math.prod(aval.shape) for aval in jaxpr.out_avals):
        raise UsageError("the function returns no array to compare")
    wanted = layout.shardings_of("out_shardings", request.out_shardings, function.result, mesh)
    outputs = [wanted[n] for n in function.returned]
    outputs += [None] * (len(function.names) - len(outputs))
    callbacks = Callbacks(jaxpr)
    laid_out = way(replace(laid_out, outputs=tuple(outputs)))
    names = function.input_names, tuple(function.names)
    return Program(callbacks.quiet, inputs, *names, laid_out, callbacks), function


def _ways(mesh: Mesh | None) -> Iterator[Callable[[Layout], Layout]]:
    yield lambda as_given: as_given
    if mesh and compat.with_explicit_axes(mesh) != mesh:
        yield lambda as_given: as_given.moved(compat.with_explicit_axes)
    yield lambda as_given: replace(as_given, mesh=None)  # some code refuses a mesh as its context
    yield _left_to_the_function


def _left_to_the_function(given: Layout) -> Layout:
    """pmap makes a mesh of its own, and accepts no other."""
    return Layout(None, (None,) * len(given.inputs), (None,) * len(given.outputs))


def _own_sharding(leaf: Any, mesh: Mesh | None) -> Sharding | None:
    """Returns an argument's sharding if it spans several devices, or else replicates it."""
    if getattr(leaf, "sharding", None) and len(leaf.sharding.device_set) > 1:
        spec: Any = getattr(leaf.sharding, "spec", None)
        if compat.unreduced_axes(spec):  # a program takes such an argument as its sum
            return NamedSharding(leaf.sharding.mesh, PartitionSpec(*compat.partitions(spec)))
        return leaf.sharding  # type: ignore[no-any-return]
    return NamedSharding(mesh, PartitionSpec()) if mesh else None
