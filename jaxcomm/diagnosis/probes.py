"""Makes the tasks of experiments. They keep off the parts that are already named."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core import catalog, plan
from jaxcomm.core.task import Devices, Task
from jaxcomm.core.topology import Topology
from jaxcomm.diagnosis.history import TrialHistory


@dataclass(frozen=True)
class Probes:
    topology: Topology
    history: TrialHistory

    @property
    def of_links(self) -> tuple[str, ...]:
        """The checks that try a link, the cheapest first."""
        over_nccl = (catalog.NCCL_PROBE,) if self.topology.platform.uses_nccl else ()
        return (*catalog.LINK_PROBES, *over_nccl)

    def alone(
        self, check: str, devices: Iterable[int], like: Task, spared: Collection[Devices] = ()
    ) -> list[Task]:
        """The check on each device by itself. Culprits that are `spared` take part too."""
        singles = self._clear([(device,) for device in devices], spared)
        return [Task(check, (each,), like.seed, self.topology.level, "probe") for each in singles]

    def on(self, check: str, subsets: Sequence[Devices], like: Task) -> list[Task]:
        row, within = catalog.BY_ID[check], self.topology
        return [
            task
            for subset in self._clear(subsets, ())
            for task in plan.tasks_for(row, replace(within, devices=subset), like.seed, "probe")
        ]

    def _clear(self, subsets: Sequence[Devices], spared: Collection[Devices]) -> list[Devices]:
        named = (part for each in self.history.attributions() for part in each.culprits)
        culprits = [set(part) for part in named if part not in spared]
        return [subset for subset in subsets if not any(c <= set(subset) for c in culprits)]
