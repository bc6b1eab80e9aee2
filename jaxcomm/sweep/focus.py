"""Draws generated programs that are like the user's own, in operations, number types and mesh."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jaxcomm.core.report import Result
from jaxcomm.sweep.generator.families import FAMILIES, Drawn
from jaxcomm.sweep.generator.program import Program

_MOST_DRAWS = 3000  # of each family
_PRODUCTS = "dot narrow-dot weighted-sum square"
_MAPPED = "shard-map collective-gradient gradient-in-shard-map"
# JAX's primitives, each with the generated operations that it makes relevant.
_LIKE = {
    "add": "fork scale",
    "all_gather": "all-gather",
    "all_to_all": "all-to-all",
    "broadcast_in_dim": "expand repeat spread",
    "concatenate": "concatenate roll",
    "conv_general_dilated": "convolution",
    "convert_element_type": "convert",
    "cumsum": "cumulative",
    "dot_general": _PRODUCTS,
    "dynamic_slice": "dynamic-slice",
    "dynamic_update_slice": "dynamic-update",
    "fft": "fft",
    "gather": "gather",
    "gradient": "gradient",
    "pad": "pad",
    "pmax": "pmax",
    "ppermute": "ppermute",
    "psum": "psum",
    "ragged_dot": "ragged-dot",
    "random_bits": "random",
    "reduce_max": "reduce",
    "reduce_scatter": "psum-scatter",
    "reduce_sum": "reduce row-norms",
    "reduce_window": "pool window-sum",
    "reshape": "reshape",
    "reshard": "explicit-dot explicit-lookup explicit-reshape explicit-sum",
    "rev": "flip mirror-pad",
    "scan": "scan",
    "scatter": "scatter update self-update",
    "select_n": "mask",
    "shard_map": _MAPPED,
    "sharding_constraint": "constraint",
    "slice": "slice stencil",
    "sort": "sort",
    "top_k": "top-k top-k-indices",
    "transpose": "transpose",
}


@dataclass(frozen=True)
class Focus:
    operations: frozenset[str]
    types: frozenset[str]
    mesh: tuple[int, ...]  # the sizes of its axes, or nothing if it has none

    @classmethod
    def on(cls, results: Iterable[Result]) -> "Focus":
        facts = [result.known for result in results]
        used = {name for each in facts for name in each.operations}
        # A primitive's variants have suffixes, as in scatter-add and reduce_window_max.
        like = (own for name, own in _LIKE.items() if any(x.startswith(name) for x in used))
        meshes = (tuple(size for size in each.mesh.values() if size > 1) for each in facts)
        return cls(
            frozenset(operation for own in like for operation in own.split()),
            frozenset(name for each in facts for name in each.types) or frozenset(["float32"]),
            max(meshes, key=math.prod, default=()),
        )

    def admits(self, program: Program) -> bool:
        in_its_types = str(program.type).partition(".")[2] in self.types
        return in_its_types and self.operations.issuperset(program.operations)

    def draw(self, seed: int, cases: int, devices: int) -> dict[str, Drawn]:
        """Returns so many programs, or all that turn up. No operation has far over its share."""
        drawn, times = dict[str, Drawn](), Counter[tuple[str, ...]]()
        for id_, each in self._candidates(seed, devices):
            times[operations := each.program.operations] += 1
            if times[operations] <= 1 + cases // len(self.operations):
                drawn[id_] = each
            if len(drawn) == cases:
                break
        return drawn

    def _candidates(self, seed: int, devices: int) -> Iterator[tuple[str, Drawn]]:
        mesh = self.mesh if math.prod(self.mesh) <= devices else ()
        for number in range(_MOST_DRAWS if self.operations else 0):
            for family in FAMILIES:
                if self.admits((each := family.draw(seed, number, devices, mesh)).program):
                    yield f"{family.name}.{number:04}", each
