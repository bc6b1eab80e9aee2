"""What a check can ask of the supervisor."""

from collections.abc import Callable
from typing import Protocol

from jaxcomm.core.wire import Event, FromWorker

Emit = Callable[[FromWorker], None]


class Supervisor(Protocol):
    def emit(self, event: FromWorker) -> None: ...

    def gather(self, text: str) -> tuple[str, ...]:
        """Waits for every process of the task to offer a text, and returns all, by rank."""


class NoSupervisor:
    """Stands for the supervisor where one process runs a check for itself, as benchmarks do."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def emit(self, event: FromWorker) -> None:
        if isinstance(event, Event):
            self.events.append(event)

    def gather(self, text: str) -> tuple[str, ...]:
        return (text,)
