"""The families of generated programs. A case is a family, a seed and a number."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxcomm.sweep.generator.builder import Choices
from jaxcomm.sweep.generator.chains.compose import compose_chain
from jaxcomm.sweep.generator.compose import compose
from jaxcomm.sweep.generator.program import Program


@dataclass(frozen=True)
class Drawn:
    """A program, and how to make it again with other choices."""

    program: Program
    choices: dict[str, int]
    family: "Family"


@dataclass(frozen=True)
class Family:
    """Once released, a family's programs must not change: saved reports serve as baselines."""

    name: str  # the prefix of its ids
    compose: Callable[[Choices, int], Program]  # given the number of devices
    salt: str = ""

    def draw(self, seed: int, number: int, devices: int) -> Drawn:
        """Draws programs until one has at least one step and a sharded argument."""
        attempt = 0
        while True:
            choices = Choices(f"{self.salt}{seed}/{number}/{attempt}")
            program = self.compose(choices, devices)
            if program.steps and any(argument.spec for argument in program.arguments):
                return Drawn(program, choices.made, self)
            attempt += 1


SHORT, CHAINS = Family("sweep", compose), Family("chain", compose_chain, "chain/")
FAMILIES = (SHORT, CHAINS)
