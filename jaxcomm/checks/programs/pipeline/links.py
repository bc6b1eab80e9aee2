"""The boundaries between a pipeline's stages, each with its transport."""

import contextlib
from collections.abc import Iterable, Sequence

import jax

from jaxcomm.core.task import Groups, Link
from jaxcomm.device.context import CheckContext
from jaxcomm.device.transport.interface import Message
from jaxcomm.device.transport.peers import Path, Peers


class Links(contextlib.ExitStack):
    """All processes make the same calls. Stages that share a process use device_put by default."""

    def __init__(self, context: CheckContext, stages: Groups) -> None:
        super().__init__()
        self.context, self.stages = context, stages
        context.note("stages", stages)
        self.paths: dict[Link, Path] = {}
        self._peers: dict[Path, Peers] = {}
        self._in_transit: list[object] = []

    def share_a_process(self, ends: Link) -> bool:
        both = {self.stages[end][0] for end in ends}
        return any(both <= set(devices) for devices in self.context.processes)

    def peers(self, path: Path) -> Peers:
        if path not in self._peers:
            self._peers[path] = self.enter_context(Peers(self.context, path))
        return self._peers[path]

    def connect(self, boundaries: Iterable[Link]) -> None:
        for ends in boundaries:
            self.paths.setdefault(ends, "device_put" if self.share_a_process(ends) else "transport")
            self.peers(self.paths[ends]).connect(self.members(ends))

    def members(self, ends: Link) -> tuple[int, ...]:
        return tuple(sorted(self.stages[ends[0]] + self.stages[ends[1]]))

    def post(
        self, ends: Link, messages: Sequence[Message], wait: bool = False
    ) -> list[jax.Array | None]:
        """Queues the messages as one group, and returns what will arrive in this process."""
        arrived = self.peers(self.paths[ends]).post(self.members(ends), messages, wait)
        self._in_transit += [messages, arrived]
        return arrived

    def settle(self, results: object) -> None:
        """Waits for all transfers, and for the results of the programs that read them."""
        for peers in self._peers.values():
            peers.wait()
        jax.block_until_ready(results)
        self._in_transit.clear()
