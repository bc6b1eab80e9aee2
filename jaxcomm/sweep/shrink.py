"""Makes a failing generated program smaller, for as long as it fails in the same way."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from jaxcomm.sweep.generator.builder import Choices
from jaxcomm.sweep.generator.compose import MOST_STEPS, compose
from jaxcomm.sweep.generator.program import Program, source_of

_PARTS = ("gradient", *(f"step {slot}" for slot in reversed(range(MOST_STEPS))))


@dataclass
class Shrinker:
    program: Program
    choices: dict[str, int]
    devices: int
    still_fails: Callable[[Program], Awaitable[bool]]

    async def drop_parts(self) -> None:
        """Leaves only the operations that the failure needs."""
        for part in _PARTS:
            if self.choices.get(part) and (part == "gradient" or len(self.program.steps) > 1):
                await self._try(part, 0)

    async def simplify(self, most_attempts: int) -> None:
        """Takes simpler options for the mesh, the sizes, the layouts and the parameters."""
        attempts, improved = 0, True
        while improved:
            improved = False
            for label in [label for label in self.choices if not label.startswith("operation")]:
                now = self.choices.get(label, 0)
                for simpler in sorted({0, now // 2} - {now}):
                    if attempts == most_attempts:
                        return
                    failed = await self._try(label, simpler)
                    attempts += failed is not None
                    if failed:
                        improved = True
                        break

    async def _try(self, label: str, number: int) -> bool | None:
        """Whether the changed program fails too. None where the change makes no other program."""
        choices = Choices(self.choices | {label: number})
        program = compose(choices, self.devices)
        narrower = set(program.operations) <= set(self.program.operations)
        if not narrower or source_of(program) == source_of(self.program):
            return None
        if not await self.still_fails(program):
            return False
        self.program, self.choices = program, choices.made
        return True
