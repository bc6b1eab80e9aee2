"""A made-up node, for the real planner, diagnosis and judge without a process or a time-out."""

import asyncio
import random
from dataclasses import dataclass
from fnmatch import fnmatchcase

from jaxcomm.checks.run import CheckRun
from jaxcomm.core import catalog, platforms
from jaxcomm.core.events import Breakdown, Comparison, Device, Mismatch, Outcome, Phase, Trial
from jaxcomm.core.node import Gpu, Machine, Node
from jaxcomm.core.options import Options
from jaxcomm.core.report import Progress
from jaxcomm.engine.cancellation import Cancellation
from jaxcomm.engine.watch import Watcher
from jaxcomm.node.rules.vetting import HostResults


@dataclass(frozen=True)
class Defect:
    """It shows in every task that holds all of `part`: a device, a link, or () for software."""

    cause: str  # wrong-result, hang or crash
    part: tuple
    cured_by: tuple = ()  # changes to the environment, as (variable, value or None)
    spreads: bool = False  # the wrong values reach every device, as after a reduction
    rate: float = 1.0  # the share of those tasks in which it does show
    checks: tuple = ("*",)  # globs for the only checks in which it shows
    fewest_devices: int = 1  # of a task in which it shows
    got: str = "1"

    def shows_in(self, task, rng):
        return (
            set(self.part) <= set(task.devices)
            and not set(self.cured_by) & set(task.changes)
            and any(fnmatchcase(task.check, glob) for glob in self.checks)
            and len(task.devices) >= self.fewest_devices
            and rng.random() < self.rate
        )


async def _no_virtual_devices(task):
    return None


class SimulatedMachine:
    def __init__(self, size, *defects, platform=platforms.CUDA, seed=0):
        self.defects, self.tasks, self._rng = defects, [], random.Random(seed)
        devices = tuple(Device("H100", n, f"GPU-{n}", capability=(9, 0)) for n in range(size))
        gpus = tuple(Gpu("H100", f"GPU-{n}", n, n, capability=(9, 0)) for n in range(size))
        self.machine = Machine(platform, devices, Node(gpus=gpus if platform.has_cards else ()))

    def check(self, *only, host=None, **settings):
        options = Options(only=only, **settings)

        async def run_all():
            watcher = Watcher(options.timeout, Cancellation(options.deadline), Progress())
            selected = catalog.select(options.level, options.only, options.skip)
            run = CheckRun(options, selected, watcher)
            run._rerun_on_cpu = _no_virtual_devices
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
        shown = [defect for defect in self.defects if defect.shows_in(task, self._rng)]
        for defect in (each for each in shown if each.cause != "wrong-result"):
            phase = Phase("run the program", "run", task.devices)
            return Outcome((), Breakdown(defect.cause, "did not finish", phase))
        hit = {d: each.got for each in shown for d in (task.devices if each.spreads else each.part)}
        wrong = tuple(Mismatch("x", d, 1, 64, (0,), got, "0") for d, got in sorted(hit.items()))
        method = "exact" if catalog.BY_ID[task.check].computes else "bitwise"
        return Outcome((Comparison("the program", method, task.devices, wrong),))
