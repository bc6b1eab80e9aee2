"""The families of generated programs. A case is a family, a seed and a number."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from jaxcomm.core import catalog
from jaxcomm.sweep.generator.builder import Choices
from jaxcomm.sweep.generator.chains.compose import compose_chain
from jaxcomm.sweep.generator.compose import compose
from jaxcomm.sweep.generator.program import Program, Shape

_ATTEMPTS_AT_A_MESH = 10


@dataclass(frozen=True)
class Drawn:
    """A program, and how to make it again with other choices."""

    program: Program
    choices: dict[str, int]
    family: "Family"
    mesh: Shape = ()  # if that was given


@dataclass(frozen=True)
class Family:
    """Once released, a family's programs must not change: saved reports serve as baselines."""

    name: str  # the prefix of its ids
    compose: Callable[[Choices, int], Program]  # given the number of devices
    salt: str = ""

    def draw(self, seed: int, number: int, devices: int, mesh: Shape = ()) -> Drawn:
        """Draws programs until one has at least one step and a sharded argument."""
        for attempt in itertools.count():
            # Some meshes divide none of the sizes that are drawn.
            given = mesh if attempt < _ATTEMPTS_AT_A_MESH else ()
            choices = Choices(f"{self.salt}{seed}/{number}/{attempt}", given)
            program = self.compose(choices, devices)
            if program.steps and any(argument.spec for argument in program.arguments):
                break
        return Drawn(program, choices.made, self, given)


SHORT, CHAINS = Family(catalog.SWEEP, compose), Family(catalog.CHAIN, compose_chain, "chain/")
FAMILIES = (SHORT, CHAINS)
