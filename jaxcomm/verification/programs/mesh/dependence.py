"""Compares a shard_map or pmap with itself, traced with a mesh axis of size 1.

The devices run such a program as written, so only this can show that it is written wrongly.
"""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxcomm.core.errors import optional
from jaxcomm.core.events import NotTested, Phase
from jaxcomm.core.text import first_line, some
from jaxcomm.core.wire import Emit
from jaxcomm.device.compat import patches
from jaxcomm.device.compat.internals import Jaxpr
from jaxcomm.verification.events import Caveat
from jaxcomm.verification.programs.mesh import counts, draws, pmaps, shrinking, sums
from jaxcomm.verification.programs.mesh.culprit import finding_for, of_unequal_replicas
from jaxcomm.verification.programs.mesh.pmaps import NoMeaning, Reading
from jaxcomm.verification.programs.mesh.shares import Shares
from jaxcomm.verification.programs.mesh.shrinking import Axis
from jaxcomm.verification.programs.mesh.written import Written
from jaxcomm.verification.programs.reference.reruns import Reference
from jaxcomm.verification.programs.storage import Values
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.trace import FlatFunction


@dataclass(frozen=True, eq=False)
class _Shrunk:
    """One way to give a single device the program's work."""

    jaxpr: Jaxpr
    reading: Reading


def report(function: FlatFunction, reference: Reference, finest: Reference, emit: Emit) -> None:
    """Reports each mesh axis whose size matters. `finest` may be the float32 variant."""
    written = Written.of(reference, finest)
    found: dict[Axis, list[Caveat]] = reference.once("depends on the mesh", dict)
    for axis in reference.once("axes", lambda: shrinking.axes_of(reference.program.jaxpr)):
        # What an earlier call has shown is true of the program.
        found[axis] = found.get(axis) or _Test(function, written, axis, emit).findings()
        for each in found[axis]:
            emit(each)


class _Test:
    def __init__(self, function: FlatFunction, written: Written, axis: Axis, emit: Emit) -> None:
        self._function, self._written, self._axis, self._emit = function, written, axis, emit
        self._reference, self._program = written.reference, written.reference.program
        self._what = f"whether the result depends on the size of {axis}"

    def findings(self) -> list[Caveat]:
        found, ways = list[Caveat | None](), list[_Shrunk]()
        with NotTested.if_refused(f"{self._what}, as it does not run with size 1", self._emit):
            try:
                ways = self._ways()
                found.append(self._difference(ways))
            except NoMeaning as reason:
                self._emit(NotTested(f"{self._what}: {reason}"))
                found.append(self._summed_gradients() if self._axis.of_pmap else None)
        if self._axis.of_pmap and not any(found):
            with NotTested.if_refused("whether its replicas are alike", self._emit):
                found.append(of_unequal_replicas(self._reference, self._axis))
        with NotTested.if_refused("whether its shards use the same random key", self._emit):
            shrunk, jaxpr = ways[0].jaxpr if ways else None, self._program.jaxpr
            split = functools.partial(draws.for_split_arrays, jaxpr, shrunk, self._axis)
            if not self._reference.is_of_a_later_call:
                found.append(draws.alike_on_all_shards(self._reference, split(), self._axis))
        return list(dict.fromkeys(filter(None, found)))

    def _ways(self) -> list[_Shrunk]:
        program, axis = self._program, self._axis
        known: dict[Axis, list[_Shrunk] | str] = self._reference.once("ways", dict)
        if axis not in known:  # a first call may have a blank batch, and a later one a real one
            known[axis] = self._traced(
                pmaps.readings(program, axis.size) if axis.of_pmap else [Reading()]
            )
        ways = known[axis]
        if isinstance(ways, str):
            raise NoMeaning(ways)
        if not (usable := [x for x in ways if not x.reading.has_parted(self._program.inputs)]):
            raise NoMeaning("in some calls its devices have different state")
        return usable

    def _traced(self, readings: list[Reading]) -> list[_Shrunk] | str:
        """Returns the ways that can be traced, or says why there is none."""
        program, axis, ways, errors = self._program, self._axis, list[_Shrunk](), list[Exception]()
        self._emit(Phase(f"trace the function with {axis} of size 1", "trace"))
        for reading in readings:
            if not any(each.reading.dimension == reading.dimension for each in ways):
                with patches.device_counts_divided_by(1) as asked, optional(errors.append):
                    ways.append(self._shrunk(reading))
                if asked:  # the count may stand for the axis's size, or for the global batch
                    with patches.device_counts_divided_by(axis.size), optional():
                        ways.append(self._shrunk(reading))
        if ways:  # a longer loop is likelier to be a misreading than a larger batch
            return sorted(ways, key=lambda each: _turns(each.jaxpr) != _turns(program.jaxpr))
        is_plain = isinstance(errors[0], NoMeaning)
        return (
            str(errors[0]) if is_plain else f"it does not run with size 1 ({first_line(errors[0])})"
        )

    def _shrunk(self, reading: Reading) -> _Shrunk:
        inputs = reading.for_one(self._program.inputs)
        return _Shrunk(shrinking.shrunk(self._function, self._program, self._axis, inputs), reading)

    def _difference(self, ways: list[_Shrunk]) -> Caveat | None:
        """The result depends on the mesh if it differs from one device's in every way."""
        written, axis, names = self._written, self._axis, self._program.names
        differences = []
        for way in self._with_other_counts(ways):
            if not (alone := self._alone(written, way)):
                continue
            if not (leaves := self._steady(written.differing(alone))):
                if left_out := [name for n, name in enumerate(names) if n not in alone]:
                    text = f"{some(left_out, 3)} with {axis} of size 1, where it cannot be compared"
                    self._emit(NotTested(text))
                return None
            differences.append((way, alone, leaves))
        if not differences:
            raise NoMeaning("the shape of its result changes with that size")
        return self._explained(*differences[0])

    def _with_other_counts(self, ways: list[_Shrunk]) -> Iterator[_Shrunk]:
        def others(way: _Shrunk) -> list[_Shrunk]:
            changed = counts.with_one_device(way.jaxpr, self._program.jaxpr, self._axis)
            return [_Shrunk(jaxpr, way.reading) for jaxpr in changed]

        for way in ways:
            yield way
            yield from self._reference.once(("counts", way), functools.partial(others, way))

    def _explained(self, way: _Shrunk, alone: dict[int, Values], leaves: set[int]) -> Caveat | None:
        axis, jaxpr = self._axis, self._program.jaxpr
        shares = self._reference.once(("shares", way), lambda: Shares(jaxpr, way.jaxpr, axis))
        if shrinking.takes_its_only_row(way.jaxpr, axis):
            raise NoMeaning("each device takes the one row of its shard by an index")
        if shares.samples_its_rows:
            raise NoMeaning("each device draws rows of its own shard at random")
        if shares.noises:  # each device adds its own, so one constant cannot stand for them
            quiet = self._written.with_constant(draws.WITHOUT_NOISE)
            if not quiet.differing(self._alone(quiet, way)):
                return draws.alike_on_all_shards(self._reference, shares.noises, axis)
        return finding_for(self._written, {n: alone[n] for n in sorted(leaves)}, axis, shares)

    def _summed_gradients(self) -> Caveat | None:
        """Gives every device the first one's data. A mean's gradient must then be one device's."""
        program, axis, once = self._program, self._axis, self._reference.once
        summed = once(("summed", axis), lambda: sums.of_gradients_of_means(program.jaxpr, axis))
        if not summed:
            return None
        reading = Reading(pmaps.mapped_inputs(program, axis.size))
        pairs = zip(reading.for_one(program.inputs), program.inputs, strict=True)
        copies = [x if x is own else np.repeat(x, axis.size, 0) for x, own in pairs]
        written = self._written.on(copies)
        way = once(("one copy", axis), lambda: self._shrunk(reading))
        for each in self._with_other_counts([way]):
            alone = self._alone(written, each)
            averaged = written.changed("averaged", lambda x: sums.scaled(x, summed, 1 / axis.size))
            if not (leaves := written.differing(alone) & written.mended(alone, averaged)):
                return None
        return finding_for(written, {n: alone[n] for n in sorted(leaves)}, axis, None)

    def _steady(self, leaves: set[int]) -> set[int]:
        """Leaves out what changes with every trace, as checkify's error codes do."""
        program, written = self._program, self._written
        if not leaves:
            return leaves
        again = functools.partial(shrinking.retraced, self._function, program, "jaxcomm again")
        control = written.changed("again", lambda _: again(program.inputs))
        if unsteady := leaves & written.differing(dict(enumerate(control))):
            names = some((program.names[n] for n in sorted(unsteady)), 3)
            self._emit(NotTested(f"{names} with {self._axis} of size 1, as each trace changes it"))
        return leaves - unsteady

    def _alone(self, written: Written, way: _Shrunk) -> dict[int, Values]:
        """Returns the leaves that can be compared, in the shapes that the original gives them."""
        alone = written.changed(way, lambda _: way.jaxpr, way.reading.for_one(written.inputs))
        if self._axis.of_pmap:
            return dict(pmaps.comparable(written.values, alone, written.inputs))
        return {n: each for n, each in enumerate(alone) if each.shape == written.values[n].shape}


def _turns(jaxpr: Jaxpr) -> Hashable:
    return tuple(s.equation.params["length"] for s in jaxprs.sites(jaxpr) if s.name == "scan")
