"""The same function, traced with one mesh axis of size 1."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxcomm.core.events import Operation
from jaxcomm.device import compat
from jaxcomm.device.compat import Equation
from jaxcomm.verification.programs.reference import collectives
from jaxcomm.verification.programs.reference.interpreter import axes_by_dimension
from jaxcomm.verification.programs.tracing import arguments, jaxprs
from jaxcomm.verification.programs.tracing.callbacks import without_effects
from jaxcomm.verification.programs.tracing.jaxprs import Site, Source
from jaxcomm.verification.programs.tracing.program import Program
from jaxcomm.verification.programs.tracing.trace import FlatFunction

Shape = tuple[int, ...]


class NoMeaning(Exception):
    """With an axis of size 1, the function is not meant to give the same."""


@dataclass(frozen=True)
class Axis:
    name: Any
    size: int
    of_pmap: bool
    operation: Operation  # the first that maps over it

    def __str__(self) -> str:
        return "pmap's axis" if self.of_pmap else f"axis {self.name!r}"


def axes_of(program: Program) -> list[Axis]:
    axes: dict[Any, Axis] = {}
    for site in (each for each in jaxprs.sites(program.jaxpr) if each.is_manual):
        of_pmap = any(compat.is_pmap(each.equation) for each in (site, site.parent) if each)
        operation = replace(site.operation, name="pmap" if of_pmap else site.name)
        for name, size in compat.manual_axes(site.equation).items():
            axes.setdefault(name, Axis(name, size, of_pmap, operation))
    return [axis for axis in axes.values() if axis.size > 1]


def shrunk(function: FlatFunction, program: Program, axis: Axis) -> Program:
    if program.callbacks.are_replayed:
        raise NoMeaning("its io_callback would have to run again")
    variant = f"jaxcomm without {axis}"
    if axis.of_pmap:
        inputs = _for_one_replica(program, axis)
        jaxpr = function.trace(inputs, program.layout, variant)
    else:
        with compat.axis_of_size_one(axis.name):
            inputs = program.inputs
            jaxpr = function.trace(inputs, program.layout, variant)
    result = replace(program, jaxpr=without_effects(jaxpr), inputs=inputs)
    if tuple(function.names) != program.names:
        raise NoMeaning("the leaves of its result do")
    if any(each.name == axis.name for each in axes_of(result)):
        raise NoMeaning("the function sets that size itself")
    return result


def is_replicated(values: Any) -> bool:
    return np.ndim(values) > 0 and all(row.tobytes() == values[0].tobytes() for row in values)


def _for_one_replica(program: Program, axis: Axis) -> list[Any]:
    """A data-parallel step has copies of the state, and perhaps a key, beside its batch."""
    mapped = [x for x in program.inputs if np.shape(x)[:1] == (axis.size,)]
    whole = [x for x in program.inputs if np.ndim(x) and np.shape(x)[0] != axis.size]
    if not whole and not any(np.ndim(x) > 1 and is_replicated(x) for x in mapped):
        raise NoMeaning("no argument is replicated, so it is no data-parallel step")

    def joined(value: Any) -> Any:
        if np.shape(value)[:1] != (axis.size,):
            return value
        is_keys = value.dtype == np.uint32 and value.shape[1:] in ((2,), (4,))
        if is_keys or is_replicated(value):
            return value[:1]
        if value.ndim == 1:
            raise NoMeaning("each device has a number of its own")
        return value.reshape(1, -1, *value.shape[2:])

    return list(map(joined, program.inputs))


def split_blocks(program: Program, axis: Axis, results: bool = False) -> Iterator[tuple[Any, int]]:
    """The types of what each device gets a part of, with the dimension that the axis splits."""
    for site in (each for each in jaxprs.sites(program.jaxpr) if each.name == "shard_map"):
        body, specs = site.equation.params["jaxpr"], compat.shard_map_specs(site.equation)
        pairs = [*zip(body.invars, specs[0], strict=True)]
        pairs += zip(body.outvars, specs[1], strict=True) if results else ()
        for variable, spec in pairs:
            named = axes_by_dimension(spec, variable.aval.ndim, {axis.name: axis.size})
            yield from ((variable.aval, n) for n, names in enumerate(named) if names)


def drops_slices(program: Program, shrunk: Program, axis: Axis) -> bool:
    """As a pipeline's stage does with `weights[0]`: on one device, the other stages are lost."""
    whole = {
        ((*aval.shape[:n], axis.size, *aval.shape[n + 1 :]), n)
        for aval, n in split_blocks(program, axis)
        if aval.shape[n] == 1 and not arguments.is_key(aval) and aval.dtype != np.uint32
    }
    return any(
        site.equation.invars[0].aval.shape == shape and site.equation.outvars[0].aval.shape[n] == 1
        for site in jaxprs.sites(shrunk.jaxpr)
        if site.name in ("slice", "dynamic_slice")
        for shape, n in whole
    )


def groups_rows_by_itself(program: Program, axis: Axis) -> bool:
    """Routing within each shard is a design. Group sizes from outside would be a slip."""
    sites = jaxprs.sites(program.jaxpr)
    bodies = [s.within("shard_map") for s in sites if s.name.startswith("ragged_dot")]
    given = [each.aval for body in filter(None, bodies) for each in body.equation.invars]
    talks = any(axis.name in collectives.axes_of(site.equation) for site in sites)
    return bool(given) and not talks and all(aval.dtype.kind not in "iu" for aval in given)


def without_written_sizes(program: Program, shrunk: Program, axis: Axis) -> Iterator[Program]:
    """Code may divide by the axis's size as a plain number. These variants take it for that."""
    others = [each.size for each in axes_of(program) if each.name != axis.name]
    subsets = (itertools.combinations(others, n) for n in range(len(others) + 1))
    sizes = {axis.size * math.prod(subset) for subset in itertools.chain(*subsets)}
    sums = {site.source for site in jaxprs.sites(shrunk.jaxpr) if site.name in collectives.SUMS}
    written = _numbers(program, sizes) & _numbers(shrunk, sizes)
    beside_a_sum = {each for each in written if each[0] in sums}
    choices = (beside_a_sum, written, *({each} for each in sorted(written, key=str)))
    for chosen in dict.fromkeys(map(frozenset, filter(None, choices))):

        def change(site: Site, chosen: Collection[Any] = chosen) -> list[Equation]:
            def operand(atom: Any) -> Any:
                if (site.source, value := _size_in(atom, sizes)) not in chosen:
                    return atom
                smaller = value / axis.size if value > 1 else value * axis.size
                return type(atom)(np.asarray(smaller, atom.aval.dtype), atom.aval)

            return [site.equation.replace(invars=list(map(operand, site.equation.invars)))]

        yield shrunk.with_jaxpr(jaxprs.rewritten(shrunk.jaxpr, change))


def _numbers(program: Program, sizes: set[int]) -> set[tuple[Source | None, float]]:
    return {
        (site.source, value)
        for site in jaxprs.sites(program.jaxpr)
        for atom in site.equation.invars
        if (value := _size_in(atom, sizes))
    }


def _size_in(atom: Any, sizes: set[int]) -> float:
    """The value of a literal that is one of the sizes, or its inverse. Else 0."""
    if not compat.is_literal(atom) or np.ndim(atom.val) or atom.aval.dtype.kind in "bc":
        return 0
    value = float(atom.val)
    return (
        value if any(math.isclose(value, n**p, rel_tol=1e-6) for n in sizes for p in (1, -1)) else 0
    )
