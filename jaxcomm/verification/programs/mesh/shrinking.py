"""The same function, traced with one mesh axis of size 1."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from jaxcomm.core.errors import optional
from jaxcomm.core.events import Operation
from jaxcomm.device.compat import internals, patches
from jaxcomm.verification.programs.mesh import replicas
from jaxcomm.verification.programs.mesh.replicas import NoMeaning
from jaxcomm.verification.programs.reference.interpreter import axes_by_dimension
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.callbacks import without_effects
from jaxcomm.verification.programs.tracing.program import Program
from jaxcomm.verification.programs.tracing.trace import FlatFunction


@dataclass(frozen=True)
class Axis:
    name: Any
    size: int
    of_pmap: bool
    operation: Operation  # the first that maps over it
    primitive: Any  # of that operation

    @property
    def label(self) -> str | None:
        """The user knows the axis by this name. That of a pmap may have none."""
        return self.name if isinstance(self.name, str) else None

    def __str__(self) -> str:
        return "pmap's axis" if self.of_pmap else f"axis {self.name!r}"


def axes_of(program: Program) -> list[Axis]:
    axes: dict[Any, Axis] = {}
    for site in (each for each in jaxprs.sites(program.jaxpr) if each.is_manual):
        of_pmap = site.is_pmap
        operation = replace(site.operation, name="pmap" if of_pmap else site.name)
        for name, size in internals.manual_axes(site.equation).items():
            axes.setdefault(name, Axis(name, size, of_pmap, operation, site.equation.primitive))
    return [axis for axis in axes.values() if axis.size > 1]


def shrunk(function: FlatFunction, program: Program, axis: Axis) -> Program:
    if program.callbacks.are_replayed:
        raise NoMeaning("its io_callback would have to run again")
    variant = f"jaxcomm without {axis}"
    if axis.of_pmap:
        likeliest, other = replicas.inputs_for_one(program, axis.size)
        result = None
        with optional():
            result = retraced(function, program, variant, likeliest)
        result = result or retraced(function, program, variant, other)
    else:
        with patches.axis_of_size_one(axis.name, axis.primitive):
            result = retraced(function, program, variant, program.inputs)
    if any(each.name == axis.name for each in axes_of(result)):
        raise NoMeaning("the function sets that size itself")
    return result


def retraced(function: FlatFunction, program: Program, variant: str, inputs: list[Any]) -> Program:
    jaxpr = without_effects(function.trace(inputs, program.layout, variant))
    if len(function.names) != len(program.names):
        raise NoMeaning("the tree of its result changes with that size")
    return replace(program, jaxpr=jaxpr, inputs=inputs)


def split_blocks(program: Program, axis: Axis, results: bool = False) -> Iterator[tuple[Any, int]]:
    """The types of what each device gets a part of, with the dimension that the axis splits."""
    for site in (each for each in jaxprs.sites(program.jaxpr) if each.name == "shard_map"):
        body, specs = site.equation.params["jaxpr"], internals.shard_map_specs(site.equation)
        pairs = [*zip(body.invars, specs[0], strict=True)]
        pairs += zip(body.outvars, specs[1], strict=True) if results else ()
        for variable, spec in pairs:
            named = axes_by_dimension(spec, variable.aval.ndim, {axis.name: axis.size})
            yield from ((variable.aval, n) for n, names in enumerate(named) if names)
