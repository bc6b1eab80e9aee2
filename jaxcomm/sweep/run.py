"""One sweep: the cases, then the shrinking and confirmation of what failed."""

import asyncio
import functools
import math
import re
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from jaxcomm.core import catalog
from jaxcomm.core.naming import mask_of
from jaxcomm.core.options import Options
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.engine.environment import Interpreter
from jaxcomm.engine.watch import Watcher
from jaxcomm.sweep import bugs
from jaxcomm.sweep.bugs import Failure
from jaxcomm.sweep.focus import Focus
from jaxcomm.sweep.generator.builder import Choices
from jaxcomm.sweep.generator.families import FAMILIES, Drawn
from jaxcomm.sweep.generator.known import KNOWN
from jaxcomm.sweep.generator.program import Program
from jaxcomm.sweep.generator.source import source_of
from jaxcomm.verification import cases
from jaxcomm.verification.cases import Judged
from jaxcomm.verification.events import Examine
from jaxcomm.verification.runner import CaseRunner

_AT_ONCE = 64
# Attempts at shrinking one bug. Each abort costs a worker, so those get fewer.
_ATTEMPTS, _ATTEMPTS_AT_AN_ABORT = 50, 15
_STEP, _OPERATION = re.compile(r"(.*: )?step \d"), re.compile(r"(.*: )?operation \d")


@dataclass(frozen=True)
class Sweep:
    cases: int
    regressions: bool
    # Takes a name and a case's text, and returns where it was put or why not.
    save: Callable[[str, str], str] | None
    focus: Focus | None = None  # with one, `cases` counts all programs, and none is simplified


async def run_sweep(
    sweep: Sweep, options: Options, watcher: Watcher, python: Interpreter | None = None
) -> Report:
    invocation = options.invocation("sweep", seed=options.seed)
    runner = CaseRunner(options, watcher, python)
    try:
        judged, machine = await runner.start(one_model=True), runner.machine
        if judged or len(machine.devices) < 2:
            watcher.progress.begin(machine, ())
        else:
            judged = await _SweepRun(sweep, options, watcher, runner).execute()
    finally:
        runner.close()
    gaps = [*bugs.refusals([each.result for each in judged])]
    if len(machine.devices) == 1:
        gaps.append("Nothing can be sharded over one device: try --platform cpu --devices 8.")
    return cases.conclude(invocation, machine, judged, watcher.cancellation, gaps)


@dataclass
class Shrinker:
    drawn: Drawn  # the smallest so far
    devices: int
    still_fails: Callable[[Program], Awaitable[bool]]

    async def drop_parts(self) -> None:
        """Leaves only the operations that the failure needs."""
        steps = [label for label in reversed(self.drawn.choices) if _STEP.fullmatch(label)]
        for part in ("gradient", *sorted(steps, key=len)):
            is_the_last = part in steps and ":" not in part and len(self.drawn.program.steps) == 1
            if self.drawn.choices.get(part) and not is_the_last:
                await self._try(part, 0)

    async def simplify(self, most_attempts: int) -> None:
        """Takes simpler options for the mesh, the sizes, the layouts and the parameters."""
        attempts, improved = 0, True
        while improved:
            improved = False
            for label in [each for each in self.drawn.choices if not _OPERATION.fullmatch(each)]:
                now = self.drawn.choices.get(label, 0)
                for simpler in sorted({0, now // 2} - {now}):
                    if attempts == most_attempts:
                        return
                    failed = await self._try(label, simpler)
                    attempts += failed is not None
                    if failed:
                        improved = True
                        break

    async def _try(self, label: str, number: int) -> bool | None:
        """Returns whether the variant fails too, or None if it is unchanged or adds operations."""
        choices = Choices(self.drawn.choices | {label: number}, self.drawn.mesh)
        program = self.drawn.family.compose(choices, self.devices)
        narrower = set(program.operations) <= set(self.drawn.program.operations)
        if not narrower or source_of(program) == source_of(self.drawn.program):
            return None
        if not await self.still_fails(program):
            return False
        self.drawn = replace(self.drawn, program=program, choices=choices.made)
        return True


class _SweepRun:
    def __init__(
        self, sweep: Sweep, options: Options, watcher: Watcher, runner: CaseRunner
    ) -> None:
        self._sweep, self._options, self._watcher = sweep, options, watcher
        self._runner, self._machine = runner, runner.machine
        self._devices = len(runner.machine.devices)
        self._results: dict[str, Result] = {}
        self._failures: list[Failure] = []
        self._findings: list[Finding] = []
        self._seen: dict[str, Judged] = {}  # what failed, and what was tried in shrinking

    async def execute(self) -> list[Judged]:
        sweep, seed, focus = self._sweep, self._options.seed, self._sweep.focus
        known = {
            f"{catalog.REGRESSION}.{each.name}": each
            for each in KNOWN
            if sweep.regressions and math.prod(each.program.mesh.values()) <= self._devices
            if not focus or focus.admits(each.program)
        }
        numbers = {
            f"{family.name}.{number:04}": functools.partial(
                family.draw, seed, number, self._devices
            )
            for family in FAMILIES
            for number in range(0 if focus else sweep.cases)
        }
        focused = focus.draw(seed, sweep.cases, self._devices) if focus else {}
        ids = [*known, *numbers, *focused]
        self._watcher.progress.begin(self._machine, ids)
        waiting = iter(ids)

        async def take_turns() -> None:
            for id_ in waiting:
                if self._watcher.cancellation.reason:
                    return
                if id_ in known:
                    await self._case(id_, known[id_].program, None, known[id_].report)
                else:
                    drawn = focused.get(id_) or numbers[id_]()
                    await self._case(id_, drawn.program, drawn)

        await asyncio.gather(*(take_turns() for _ in range(_AT_ONCE)))
        groups = bugs.grouped(sorted(self._failures, key=lambda failure: failure.id))
        # Two groups may shrink to the same operations.
        simple = [
            each for group in await asyncio.gather(*map(self._simplified, groups)) for each in group
        ]
        found = await asyncio.gather(*map(self._bug, bugs.grouped(simple)))
        cut_short = f"interrupted by {self._watcher.cancellation.reason}"
        results = [self._results.get(id_) or Result(id_, "skip", cut_short) for id_ in ids]
        unjudged = sorted((check, each.cause) for each in self._findings for check in each.checks)
        others = [
            replace(each, checks=tuple(check for check, own in unjudged if own == cause))
            for cause, each in {each.cause: each for each in self._findings}.items()
        ]
        # A finding covers many results, so the first result carries all the findings.
        findings = (*map(self._on_the_same_gpus, found), *others)
        return [Judged(result, () if n else findings) for n, result in enumerate(results)]

    def _on_the_same_gpus(self, found: Finding) -> Finding:
        gpus = self._machine.node.gpus
        if not self._machine.platform.has_cards or len(gpus) == self._devices:
            return found
        mask = mask_of(gpus[: self._devices], self._machine.mask)
        return replace(found, rerun=f"{mask} {found.rerun}")

    async def _case(
        self,
        id_: str,
        program: Program,
        drawn: Drawn | None,
        upstream: str | None = None,
    ) -> None:
        if (judged := await self._examine(id_, program)) is None:
            return
        self._results[id_] = judged.result
        self._watcher.progress.finished(judged.result)
        if judged.result.status != "fail":
            self._findings += [replace(each, checks=(id_,)) for each in judged.findings]
            return
        self._seen[source_of(program)] = judged
        failure = Failure(id_, bugs.symptom_of(judged), program, drawn, upstream)
        if shrinker := self._shrinker(failure):
            await shrinker.drop_parts()
            failure = replace(failure, program=shrinker.drawn.program, drawn=shrinker.drawn)
        self._failures.append(failure)

    async def _simplified(self, group: list[Failure]) -> list[Failure]:
        first, *others = group
        if not self._sweep.focus and (shrinker := self._shrinker(first)):
            await shrinker.simplify(_ATTEMPTS_AT_AN_ABORT if first.cause == "crash" else _ATTEMPTS)
            first = replace(first, program=shrinker.drawn.program)
        return [first, *(replace(other, program=first.program) for other in others)]

    async def _bug(self, group: list[Failure]) -> Finding:
        first, program = group[0], group[0].program
        versions, shown = self._machine.versions, self._seen[source_of(program)]
        title = f"With JAX {versions['jax']}, {program.title} {first.symptom.words}."
        text, remark = source_of(program, title), ""
        # As jaxcomm verify would run it: in a fresh worker, with the operation at fault located.
        again = await self._runner.examine(first.id, Examine("<case>", text))
        if again and again.result.wrong:
            shown = replace(again, findings=(replace(again.findings[0], cause=first.cause),))
        elif again and again.result.status == "fail" and (cured := again.findings[0]).cure:
            (seen,) = shown.findings
            seen = replace(seen, operation=cured.operation, cure=cured.cure, advice=cured.advice)
            shown = replace(shown, findings=(seen,))
        elif again and not again.result.breakdowns and first.cause not in ("crash", "hang"):
            remark = "Run alone, with room for rounding, this case passes."
        found = bugs.finding_of(group, program, shown, remark)
        flags = self._options.flags("platform", "devices")
        if self._sweep.save is None:
            flags += ["--cases", str(self._sweep.cases), *self._options.flags("seed")]
            return replace(found, rerun=shlex.join(["jaxcomm", "sweep", *flags, "--save", "cases"]))
        name = "_".join([*program.operations, first.cause]).replace("-", "_")
        try:
            path = self._sweep.save(name.removesuffix("_compiler_bug"), text)
        except OSError as error:
            self._watcher.unsaved.append(f"cannot save a case: {error}")
            return replace(found, evidence=(*found.evidence, f"not saved: {error}"))
        rerun = shlex.join(["jaxcomm", "verify", path, *flags])
        return replace(found, evidence=(*found.evidence, f"saved as {path}"), rerun=rerun)

    def _shrinker(self, failure: Failure) -> Shrinker | None:
        """Returns None for a known program, and for a hang, where each try would time out."""

        async def still_fails(program: Program) -> bool:
            text = source_of(program)
            judged = self._seen.get(text) or await self._examine(failure.id, program)
            if judged is None:
                return False
            self._seen[text] = judged
            return judged.result.status == "fail" and bugs.symptom_of(judged) == failure.symptom

        if failure.drawn is None or failure.cause == "hang":
            return None
        return Shrinker(failure.drawn, self._devices, still_fails)

    async def _examine(self, id_: str, program: Program) -> Judged | None:
        case = Examine("<case>", source_of(program), exactly=True, stepwise=program.stepwise)
        judged = await self._runner.examine(id_, case)
        return judged and bugs.of_generated(judged, program)
