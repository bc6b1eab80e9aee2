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

CAPABILITIES = {"H100": (9, 0), "A100": (8, 0), "A800": (8, 0), "A10": (8, 6)}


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
    physical: bool = False  # the wrong values look as no bug in software would make them
    in_memory: int = 0  # its address, if only a test of memory that gets so far shows it alone
    taken: int = 3 << 30  # of a card's memory, when it shows

    def shows_in(self, task, rng):
        if self.in_memory and task.check == catalog.MEMORY_PROBE:
            return task.taken > self.in_memory and set(self.part) <= set(task.devices)
        together = 1 if _is_apart(task) else len(task.devices)
        return (
            set(self.part) <= set(task.devices)
            and not set(self.cured_by) & set(task.changes)
            and any(fnmatchcase(task.check, glob) for glob in self.checks)
            and together >= max(self.fewest_devices, len(self.part))
            and rng.random() < self.rate
        )


def _is_apart(task):
    """Each device works by itself in an ordinal check."""
    return task.check.startswith("ordinal.")


async def _no_virtual_devices(task):
    return None


class SimulatedMachine:
    def __init__(self, size, *defects, platform=platforms.CUDA, seed=0, models=None):
        self.defects, self.tasks, self._rng = defects, [], random.Random(seed)
        cards = [(n, name, CAPABILITIES[name]) for n, name in enumerate(models or ["H100"] * size)]
        devices = tuple(Device(name, n, f"GPU-{n}", capability=c) for n, name, c in cards)
        gpus = tuple(Gpu(name, f"GPU-{n}", n, n, capability=c) for n, name, c in cards)
        self.machine = Machine(platform, devices, Node(gpus=gpus if platform.has_cards else ()))

    def check(self, *only, host=None, **settings):
        options = Options(only=only, **settings)

        offered = catalog.offered_by_accept("local") if options.accept else catalog.CHECKS

        async def run_all():
            watcher = Watcher(options.timeout, Cancellation(options.deadline), Progress())
            selected = catalog.select(options.level, options.only, options.skip, offered)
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

        def reach(defect):
            return defect.part if defect.part and _is_apart(task) else task.devices

        for defect in (each for each in shown if each.cause != "wrong-result"):
            phase = Phase("run the program", "run", reach(defect))
            return Outcome((), Breakdown(defect.cause, "did not finish", phase))
        hit = {d: each.got for each in shown for d in (reach(each) if each.spreads else each.part)}
        wrong = tuple(Mismatch("x", d, 1, 64, (0,), got, "0") for d, got in sorted(hit.items()))
        computes = catalog.BY_ID[task.check].computes or task.check == catalog.SIZES
        method = "exact" if computes else "bitwise"
        physical = any(each.physical for each in shown)
        taken = max((each.taken for each in shown), default=0) * self.machine.platform.has_cards
        groups = zip(task.devices) if _is_apart(task) else [task.devices]
        return Outcome(
            tuple(
                Comparison(
                    "the program",
                    method,
                    group,
                    own,
                    physical=physical and bool(own),
                    taken=taken * bool(own),
                )
                for group in groups
                for own in [tuple(each for each in wrong if each.device in group)]
            )
        )
