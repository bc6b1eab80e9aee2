"""What a run tells its observer while it goes on."""

from collections.abc import Sequence

from jaxcomm.core.events import Phase
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Result
from jaxcomm.core.task import Task


class Progress:
    """Shows nothing. The terminal's observer overrides these."""

    def working(self, task: Task | None, phase: Phase) -> None:
        """A worker entered a new phase."""

    def begin(
        self,
        machine: Machine,
        checks: Sequence[str],
        planted: Sequence[str] = (),
        nodes: Sequence[str] = (),
    ) -> None:
        """The devices are known, and so are the checks that will have a result."""

    def notice(self, text: str) -> None:
        """A long task says how far it has come."""

    def found(self, cause: str, summary: str) -> None:
        """Diagnosis has named a culprit. The run goes on."""

    def finished(self, result: Result) -> None:
        """One of those checks has its result."""

    def tried(self, result: Result) -> None:
        """A step of a search, which could not be announced beforehand, has its result."""
