"""Code may divide by an axis's size as a plain number, which a smaller mesh leaves as it is."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcomm.device.compat import internals
from jaxcomm.device.compat.internals import Equation
from jaxcomm.verification.programs.mesh.shrinking import Axis, axes_of
from jaxcomm.verification.programs.reference import collectives
from jaxcomm.verification.programs.tracing import jaxprs
from jaxcomm.verification.programs.tracing.jaxprs import Site, Source
from jaxcomm.verification.programs.tracing.program import Program

_MOST_GUESSES = 4
_KEEP_THE_VALUE = ("convert_element_type", "pvary", "pbroadcast", "broadcast_in_dim", "stage")


class Division(NamedTuple):
    source: Source | None
    by: int


def guesses(program: Program, shrunk: Program, axis: Axis) -> Iterator[tuple[Division, Program]]:
    """Variants of `shrunk` in which divisions that both programs have follow the axis."""
    others = [each.size for each in axes_of(program) if each.name != axis.name]
    subsets = (itertools.combinations(others, n) for n in range(len(others) + 1))
    sizes = {axis.size * math.prod(subset) for subset in itertools.chain(*subsets)}
    found = _divisions(shrunk)
    in_both = set(found.values()) & set(_divisions(program).values())
    written = tuple(sorted((each for each in in_both if each.by in sizes), key=str))
    choices = dict.fromkeys((written, *((each,) for each in written)) if written else ())
    for chosen in itertools.islice(choices, _MOST_GUESSES):

        def change(site: Site, chosen: tuple[Division, ...] = chosen) -> list[Equation]:
            equation = site.equation
            if (division := found.get(id(equation))) is None or division not in chosen:
                return [equation]
            value, number = equation.invars
            smaller = (division.by / axis.size) ** (1 if site.name == "div" else -1)
            return [
                equation.replace(
                    invars=[value, internals.literal(np.array(smaller, number.aval.dtype))]
                )
            ]

        yield chosen[0], shrunk.with_jaxpr(jaxprs.rewritten(shrunk.jaxpr, change))


def _divisions(program: Program) -> dict[int, Division]:
    """By their equations' ids. Not those of a mean, whose count may be the size by chance."""
    sites = jaxprs.sites(program.jaxpr)
    makers = {id(each): site.equation for site in sites for each in site.equation.outvars}

    def origin(atom: Any) -> Any:
        """A literal, or the name of the operation that gave the value."""
        while (maker := makers.get(id(atom))) and maker.primitive.name in _KEEP_THE_VALUE:
            atom = maker.invars[0]
        return maker.primitive.name if maker else atom

    found, means = {}, set()
    for site in (each for each in sites if each.name in ("div", "mul")):
        value, number = map(origin, site.equation.invars)
        if not internals.is_literal(number) or np.ndim(number.val) or np.iscomplexobj(number.val):
            continue
        by = float(number.val) if site.name == "div" else 1 / (float(number.val) or math.inf)
        if not (1 < by < 2**20 and math.isclose(by, round(by), rel_tol=1e-6)):
            continue
        division, made_by = (
            Division(site.source, round(by)),
            value if isinstance(value, str) else "",
        )
        if site.name == "div" and made_by == "reduce_sum":
            means.add(division)
        elif site.name == "div" or made_by in collectives.SUMS:
            found[id(site.equation)] = division
    return {key: division for key, division in found.items() if division not in means}
