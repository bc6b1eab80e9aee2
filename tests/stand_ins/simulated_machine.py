"""A made-up node, for the real planner, diagnosis and judge without a process or a time-out."""

import asyncio
from dataclasses import dataclass

from jaxcomm.checks.run import CheckRun
from jaxcomm.core import catalog, platforms
from jaxcomm.core.events import Comparison, Device, Mismatch, Phase
from jaxcomm.core.machine import Machine
from jaxcomm.core.node import Gpu, Node
from jaxcomm.core.options import Options
from jaxcomm.core.progress import Progress
from jaxcomm.core.trial import Breakdown, Outcome, Trial
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.watch import Watcher
from jaxcomm.node.rules.vetting import HostResults


@dataclass(frozen=True)
class Defect:
    """It shows in every task that holds all of `part`: a device, or the two ends of a link."""

    cause: str  # wrong-result, hang or crash
    part: tuple
    cured_by: tuple = ()  # changes to the environment, as (variable, value or None)
    spreads: bool = False  # the wrong values reach every device, as after a reduction

    def shows_in(self, task):
        return set(self.part) <= set(task.devices) and not set(self.cured_by) & set(task.changes)


class SimulatedMachine:
    def __init__(self, size, *defects, platform=platforms.CUDA):
        self.defects, self.tasks = defects, []
        devices = tuple(Device("H100", n, f"GPU-{n}", capability=(9, 0)) for n in range(size))
        gpus = tuple(Gpu("H100", f"GPU-{n}", n, n, capability=(9, 0)) for n in range(size))
        self.machine = Machine(platform, devices, Node(gpus=gpus if platform.has_cards else ()))

    def check(self, *only, host=None, **settings):
        options = Options(only=only, **settings)

        async def run_all():
            watcher = Watcher(options.timeout, Cancellation(), Progress())
            selected = catalog.select(options.level, options.only, options.skip)
            run = CheckRun(options, selected, watcher)
            await run.execute(self.machine, host or HostResults(), self)
            return run.report()

        return asyncio.run(run_all())

    def has_room(self, task, most_workers):
        return not any(each.get_name() == "trial" for each in asyncio.all_tasks())

    def start(self, task, most_workers):
        self.tasks.append(task)
        return asyncio.create_task(self._run(task), name="trial")

    async def _run(self, task):
        ranks = len(task.groups) if catalog.between(task) else 1
        return Trial(task, (self._outcome(task),) * ranks, 1.0)

    def _outcome(self, task):
        shown = [defect for defect in self.defects if defect.shows_in(task)]
        for defect in (each for each in shown if each.cause != "wrong-result"):
            phase = Phase("run the program", "run", task.devices)
            return Outcome((), Breakdown(defect.cause, "did not finish", phase))
        hit = {d for each in shown for d in (task.devices if each.spreads else each.part)}
        wrong = tuple(Mismatch("x", device, 1, 64, (0,), "1", "0") for device in sorted(hit))
        return Outcome((Comparison("the program", "exact", task.devices, wrong),))
