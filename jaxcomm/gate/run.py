"""Runs the gate: sets up both sides, and runs the user's code and a sweep on each."""

import contextlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core.causes import DOES_NOT_RUN, finding
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Phase
from jaxcomm.core.options import Options
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.verdict import is_ours
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.scratch import scratch_folder
from jaxcomm.engine.watch import Watcher
from jaxcomm.environments import uv
from jaxcomm.environments.plugin import with_gpu_compiler
from jaxcomm.environments.probe import why_unfaithful
from jaxcomm.environments.uv import Unavailable, Uv
from jaxcomm.gate import decision, sides
from jaxcomm.gate.decision import Evidence
from jaxcomm.gate.sides import Side
from jaxcomm.reports import compare
from jaxcomm.sweep.focus import Focus
from jaxcomm.sweep.run import Sweep, run_sweep
from jaxcomm.verification import turns
from jaxcomm.verification.workload import Workload
from jaxcomm.workspace import folder

_TO_SET_UP = "Name a Python that has JAX, or requirements that install. --python chooses the base."
_TO_SEED = (
    "Give its random numbers and its data a fixed seed, and let it resume from nothing outside "
    "its working folder. On GPUs, try XLA_FLAGS=--xla_gpu_deterministic_ops=true."
)


@dataclass(frozen=True)
class Gate:
    old: Side
    new: Side
    workload: Workload | None  # without one, the sweep decides
    sweep: Sweep | None
    is_focused: bool  # the sweep is to draw on what the workload uses
    packages: Sequence[str]
    base_python: str | None
    keep: Callable[[str, Report], None]  # takes a name, and one side's report
    words: Sequence[str]  # of the command line


class _Obstacle(Exception):
    """Ends the gate early with these findings."""

    def __init__(self, *findings: Finding) -> None:
        self.findings = findings


class Gatekeeper:
    def __init__(self, gate: Gate, options: Options, watcher: Watcher) -> None:
        self._gate, self._options, self._watcher = gate, options, watcher
        self._workload = gate.workload or Workload()
        self._noun = "the command" if self._workload.command else "the cases"
        self._seen = Evidence(gate.workload.name if gate.workload else "")

    async def run(self) -> Report:
        seed = self._options.seed if self._gate.sweep else None
        invocation = self._options.invocation("gate", seed=seed)
        cancellation = self._watcher.cancellation
        with contextlib.ExitStack() as stack:
            try:
                old = await self._python(self._gate.old, stack)
                new = await self._python(self._gate.new, stack)
                self._watcher.progress.notice(folder.notice())
                if self._gate.workload:
                    await self._compare_the_workload(old, new)
                    await self._compare_the_times(old, new)
                await self._compare_the_sweeps(old, new)
            except _Obstacle as obstacle:
                early = finding("interrupted", f"{cancellation.reason} ended the run early")
                found = (early,) if cancellation.reason else obstacle.findings
                self._seen = replace(self._seen, obstacles=found)
        rerun = shlex.join(["jaxcomm", *self._gate.words])
        return decision.decide(invocation, self._seen, rerun, cancellation.elapsed)

    async def _python(self, side: Side, stack: contextlib.ExitStack) -> Interpreter:
        def cancelled() -> object:
            return self._watcher.cancellation.reason

        self._announce(f"set up {side}")
        builder, target = Uv(self._gate.base_python, cancelled), self._options.target
        try:
            if side.python and not target:
                return await sides.existing(side.python, cancelled)
            # Beside uv's own cache, so that it can link files instead of copying them.
            uv.make_cache(cache := uv.default_cache())
            scratch = stack.enter_context(scratch_folder(cache))
            python = await (
                sides.existing(side.python, cancelled)
                if side.python
                else sides.built(side, builder, scratch / side.name, self._gate.packages)
            )
            return await with_gpu_compiler(python, builder, scratch / "gpu") if target else python
        except Unavailable as error:
            raise _obstacle(f"{side} cannot be used: {error}", _TO_SET_UP) from None

    async def _compare_the_workload(self, old: Interpreter, new: Interpreter) -> None:
        before = await self._verify(old, "old")
        self._seen = replace(self._seen, old=before)
        obstacles = decision.of_the_old_side(before) if before.verdict == "error" else []
        if any(each.cause in (*DOES_NOT_RUN, "unsupported-jax") for each in obstacles):
            raise _Obstacle(*obstacles)
        after = await self._verify(new, "new", saves=True)
        self._seen = replace(self._seen, new=after)
        if obstacles:  # the new side may still be worse, by not running at all
            self._seen = replace(self._seen, more=tuple(decision.broken_only_in(after, before)))
            raise _Obstacle(*obstacles)
        compared = _compared(before, after)
        if _may_be_chance(compared):
            again = await self._verify(old, "old-again")
            if unsteady := _may_be_chance(_compared(before, again)):
                words = unsteady[0].summary.removeprefix("new: ")
                raise _obstacle(f"two runs of the old side differ: {words}", _TO_SEED)
            self._seen = replace(self._seen, workload=compared)
            compared = await self._with_a_tried_cure(before, new, compared)
        self._seen = replace(self._seen, workload=compared)

    async def _with_a_tried_cure(
        self, before: Report, new: Interpreter, compared: Report
    ) -> Report:
        """Runs the new side with the settings that may give it the old values."""
        cures = [found.cure for found in _changed_values(compared) if found.cure]
        changes: dict[str, str | None] = {n: v for cure in cures for n, v in cure.env.items()}
        changes |= {name: None for cure in cures for name in cure.unset}
        if not changes:
            return compared
        again = _compared(before, await self._verify(new.changed(changes), "new-with-old-settings"))
        return decision.with_outcome_of_cure(compared, again)

    async def _compare_the_times(self, old: Interpreter, new: Interpreter) -> None:
        def by_itself(python: Interpreter, name: str) -> turns.Measure:
            async def measure() -> Report:
                self._announce(f"time {self._noun}: {name}")
                report = await self._workload.measure(python, self._options, self._watcher)
                if self._watcher.cancellation.reason:
                    raise _Obstacle
                return report

            return measure

        compared = self._seen.workload
        if compared and compared.changes:
            measures = by_itself(old, "old"), by_itself(new, "new")
            found, costs = await turns.slowdowns(compared.changes.costs, *measures, compared.allow)
            compared = replace(compared, changes=replace(compared.changes, costs=tuple(costs)))
            self._seen = replace(self._seen, workload=compared, more=tuple(found))

    async def _compare_the_sweeps(self, old: Interpreter, new: Interpreter) -> None:
        sweep, gap = self._gate.sweep, "The sweep, which was left out."
        if sweep and self._gate.is_focused and self._seen.new:
            focus = Focus.on(self._seen.new.results)
            gap = "The sweep, as no program that ran has an operation that it generates."
            sweep = replace(sweep, focus=focus) if focus.operations else None
        try:
            if sweep:
                gap = await self._sweep(sweep, old, new)
        except _Obstacle as obstacle:
            if not (self._gate.workload and obstacle.findings):
                raise
            gap = f"The sweep: {obstacle.findings[0].summary}."
        self._seen = replace(self._seen, gaps=(gap,) * bool(gap))

    async def _sweep(self, sweep: Sweep, old: Interpreter, new: Interpreter) -> str:
        """Returns what it has left untested, if anything."""
        reports, quiet = [], self._watcher.quiet
        for name, python, asked in (("old", old, replace(sweep, save=None)), ("new", new, sweep)):
            self._announce(f"sweep the compiler: {name}")
            # Only what the new compiler gets wrong needs a workaround, and advice is to be quick.
            diagnose = self._options.diagnose and name == "new" and not sweep.focus
            options = replace(self._options, diagnose=diagnose, target="", measures=False)
            with folder.workspace() as space:  # the user's XLA_FLAGS may ask for dumps
                reports.append(await run_sweep(asked, options, quiet, space.for_(python)))
            self._ran(f"sweep-{name}", reports[-1])
            if obstacles := [f for f in reports[0].findings if is_ours(f)]:
                raise _Obstacle(*obstacles)
            if len(reports[0].devices) < 2:
                raise _obstacle("it needs two devices", "Give a script, or more devices.")
        self._seen = replace(self._seen, sweep=_compared(*reports))
        if not self._gate.workload:
            self._seen = replace(self._seen, old=reports[0], new=reports[1])
        return "Generated programs unlike yours; --cases 500 sweeps those." * bool(sweep.focus)

    async def _verify(self, python: Interpreter, name: str, saves: bool = False) -> Report:
        workload = self._workload
        if not saves:
            workload = replace(workload, asked=replace(workload.asked, save=None))
        self._announce(f"run {self._noun}: {name}")
        report = await workload.verify(python, self._options, self._watcher)
        self._ran(f"verify-{name}", report)
        if why := why_unfaithful(python, report):
            raise _obstacle(f"on the {name.partition('-')[0]} side, {why}", _TO_SET_UP)
        return report

    def _announce(self, activity: str) -> None:
        self._watcher.progress.working(None, Phase(activity, "host"))

    def _ran(self, name: str, report: Report) -> None:
        if self._watcher.cancellation.reason:
            raise _Obstacle
        self._gate.keep(name, report)
        release = f", JAX {report.versions['jax']}" if "jax" in report.versions else ""
        tried = Result(f"{name}{release}: {report.summary}", report.verdict)
        if report.command == "sweep" and self._gate.workload and report.verdict == "fail":
            tried = Result(f"{tried.id}; generated programs do not decide", "warn")
        self._watcher.progress.tried(tried)


def _compared(old: Report, new: Report) -> Report:
    try:
        return compare.compare(old, new)
    except UsageError as error:
        advice = "Give both sides the same kind and number of devices, and programs that run."
        raise _obstacle(str(error), advice) from None


def _changed_values(compared: Report) -> list[Finding]:
    return [found for found in compared.findings if found.cause == "values-changed"]


def _may_be_chance(compared: Report) -> list[Finding]:
    """Returns the findings that a missing seed, or files left by the last run, could explain."""
    causes = ("values-changed", "command-failed", "no-program", "check-vanished")
    return [found for found in compared.findings if found.cause in causes and not found.allowed]


def _obstacle(summary: str, advice: str) -> _Obstacle:
    return _Obstacle(replace(finding("not-comparable", summary), advice=advice))
