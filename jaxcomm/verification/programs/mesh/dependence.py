"""Holds a shard_map or pmap against itself, traced with a mesh axis of size 1.

The devices do what such a program says, so only this can show that it says the wrong thing.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxcomm.core.events import Caveat, NotTested, Phase
from jaxcomm.core.text import some
from jaxcomm.device.supervisor_link import Emit
from jaxcomm.models.problem import Array
from jaxcomm.verification.programs.mesh import draws, shrinking, slips
from jaxcomm.verification.programs.mesh.shrinking import Axis
from jaxcomm.verification.programs.reference.reruns import Reference
from jaxcomm.verification.programs.reference.tolerance import LooseTolerance, Tolerance
from jaxcomm.verification.programs.tracing import precision
from jaxcomm.verification.programs.tracing.program import Program
from jaxcomm.verification.programs.tracing.trace import FlatFunction

_MOST_GUESSES = 4  # at which number in the code is the axis's size


class MeshDependence:
    """`reference` is of the program, or of its float32 variant."""

    def __init__(
        self, function: FlatFunction, program: Program, reference: Reference, emit: Emit
    ) -> None:
        self._function, self._program, self._emit = function, program, emit
        self._reference = reference
        self._as_written: Tolerance | None = None

    def report(self) -> None:
        for axis in shrinking.axes_of(self._program):
            what = f"whether the result depends on the size of {axis}"
            self._emit(Phase(f"trace the function with {axis} of size 1", "trace"))
            shrunk, found = None, None
            try:
                shrunk = shrinking.shrunk(self._function, self._program, axis)
                found = self._difference(shrunk, axis)
            except shrinking.NoMeaning as reason:
                self._emit(NotTested(f"{what}: {reason}"))
            except Exception as error:
                self._emit(NotTested.because(f"{what}, as it does not run with size 1", error))
            try:
                alike = draws.alike_on_all_shards(self._reference, self._program, shrunk, axis)
            except Exception as error:
                self._emit(NotTested.because("whether its shards draw alike", error))
                alike = None
            for caveat in filter(None, (found, alike)):
                self._emit(caveat)

    def _difference(self, shrunk: Program, axis: Axis) -> Caveat | None:
        if self._as_written is None:
            steady = draws.without_chance(self._reference.program)
            same = steady is self._reference.program
            reference = self._reference if same else self._reference.variant(steady)
            self._as_written = LooseTolerance(reference, reference.quickly())
        if not (leaves := self._differing(shrunk, axis)):
            return None
        if shrinking.drops_slices(self._program, shrunk, axis):
            raise shrinking.NoMeaning("each device takes one slice of an argument")
        if shrinking.groups_rows_by_itself(self._program, axis):
            raise shrinking.NoMeaning("it does, as each shard forms its own groups for ragged_dot")
        guesses = shrinking.without_written_sizes(self._program, shrunk, axis)
        if any(not self._differing(g, axis) for g in itertools.islice(guesses, _MOST_GUESSES)):
            return None
        slip = slips.likely_slip(leaves, self._program.inputs, axis)
        text = f"{slip.leaf} depends on the size of {axis}: {slip.how}"
        others = [name for name in leaves if name != slip.leaf]
        lines = (f"likely: {slip.guess}", *([f"also: {some(others, 4)}"] if others else ()))
        return Caveat("mesh-dependent", text, lines, axis.operation)

    def _differing(self, shrunk: Program, axis: Axis) -> dict[str, tuple[Array, Array]]:
        """Each such leaf as written, and with the axis of size 1."""
        assert self._as_written
        if self._reference.program is not self._program:
            shrunk = precision.lifted(shrunk)
        variant = self._reference.variant(draws.without_chance(shrunk))
        comparable, differing = 0, {}
        for leaf, alone in self._comparable(variant.quickly(), axis):
            comparable += 1
            if self._as_written.wrong(leaf, ..., alone).any():
                differing[self._program.names[leaf]] = (self._as_written.values[leaf], alone)
        if not comparable:
            raise shrinking.NoMeaning("the shape of its result does")
        return differing

    def _comparable(self, outputs: list[Array], axis: Axis) -> Iterator[tuple[int, Array]]:
        assert self._as_written
        for leaf, (alone, written) in enumerate(zip(outputs, self._as_written.values, strict=True)):
            if alone.shape == written.shape:
                yield leaf, alone
            elif axis.of_pmap and alone.shape == (1, *written.shape[1:]):
                # Copies that differ may be each device's own loss. Parameters must not differ.
                like_state = written.ndim > 1 and any(
                    np.shape(each) == written.shape and shrinking.is_replicated(each)
                    for each in self._program.inputs
                )
                if like_state or shrinking.is_replicated(written):
                    yield leaf, np.broadcast_to(alone, written.shape)
