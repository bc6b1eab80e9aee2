"""One run of the user's command."""

import contextlib
import itertools
import os
import re
import shlex
import shutil
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from jaxcomm.core import catalog
from jaxcomm.core.errors import UsageError
from jaxcomm.core.node import Node
from jaxcomm.core.options import Options
from jaxcomm.core.report import Report
from jaxcomm.core.text import count
from jaxcomm.engine.environment import Interpreter, for_a_target
from jaxcomm.engine.scratch import scratch_folder
from jaxcomm.engine.watch import Watcher
from jaxcomm.node import devices
from jaxcomm.node.rules import driver
from jaxcomm.node.run import survey_node
from jaxcomm.verification import cases, self_test
from jaxcomm.verification.against.run import Against
from jaxcomm.verification.cases import Judged
from jaxcomm.verification.command.exits import of_its_end
from jaxcomm.verification.command.follow import Follower, Record
from jaxcomm.verification.command.process import Command
from jaxcomm.verification.command.stalls import with_the_absent
from jaxcomm.verification.events import Draft, Observe
from jaxcomm.verification.runner import RERUN_FLAGS, CaseRunner, case_ids, verify_cases


@dataclass(frozen=True)
class CommandOptions:
    steps: int | None = None
    save: Path | None = None
    overhead: float = Observe.overhead
    against: Against | None = None

    def flags(self) -> list[str]:
        flags = ["--steps", str(self.steps)] if self.steps else []
        flags += ["--overhead", f"{self.overhead:g}"] * (self.overhead != Observe.overhead)
        return [*flags, *(self.against.flags() if self.against else ())]


async def verify_command(
    command: Command, asked: CommandOptions, options: Options, watcher: Watcher
) -> Report:
    invocation = options.invocation("verify")
    if options.cpu_only:
        command = replace(command, environment={**command.environment, "JAX_PLATFORMS": "cpu"})
    if options.target:
        command = replace(command, environment=for_a_target(command.environment, options.cpu_only))
    with contextlib.ExitStack() as stack:
        space, folder = command.workspace, None
        if asked.save:  # in a workspace, the command cannot write to the user's folder
            folder = str(
                stack.enter_context(scratch_folder(space.scratch if space else asked.save))
            )
        settings = Observe("", options.devices, options.diagnose, options.allow, asked.steps)
        settings = replace(settings, overhead=asked.overhead, follows=bool(asked.against))
        settings = replace(settings, keeps_values=options.keeps_values, judges=options.judges)
        settings = replace(settings, kept_steps=options.kept_steps, measures=options.measures)
        # It goes first, as the command may leave a checkpoint that it would resume from.
        other = asked.against and await asked.against.run(command, settings, watcher)
        record = await Follower(
            command, replace(settings, drafts=folder, target=options.target), watcher
        ).run()
        python = command.python
        prefixes = {os.path.realpath(space.outside(x) if space else x) for x in record.prefixes}
        if python and (others := prefixes - {os.path.realpath(python.prefix)}):
            raise UsageError(
                f"the command ran JAX from {min(others)}, and not from {python.prefix}: "
                "start it with python, or let it find python on PATH"
            )
        machine = devices.machine_of(Node(), record.backend, os.environ.get("CUDA_VISIBLE_DEVICES"))
        judged = [
            replace(
                each, findings=tuple(with_the_absent(f, record.whereabouts) for f in each.findings)
            )
            for each in self_test.vouched(record.judge.judged(machine), record.tested)
        ]
        for n, each in enumerate(judged if asked.save else ()):
            judged[n] = await keep(each, record, asked.save or Path(), options, watcher, python)
    judged += [each async for each in _of_devices(record, options, watcher)]
    if not self_test.has_failed(record.tested):
        ends = {
            x.result.id: x
            for x in of_its_end(
                record, judged, bool(watcher.cancellation.reason), bool(python or options.target)
            )
        }
        judged = [*(each for each in judged if each.result.id not in ends), *ends.values()]
        if asked.against and other and not watcher.cancellation.reason:
            judged.append(asked.against.judged(record, other))
    watcher.progress.begin(machine, [each.result.id for each in judged])
    flags = [*options.flags(*RERUN_FLAGS), *asked.flags()]
    rerun = shlex.join(["jaxcomm", "verify", *flags, "--", *command.words])
    judged = [each.with_rerun(rerun) for each in judged]
    return cases.conclude(invocation, machine, judged, watcher.cancellation, _gaps(record, asked))


async def _of_devices(
    record: Record, options: Options, watcher: Watcher
) -> AsyncIterator[cases.Judged]:
    """Yields findings if the command ran on virtual devices because JAX lost its GPUs."""
    backend = record.backend
    if backend and backend.platform.virtual and not options.cpu_only:
        node = await survey_node(watcher)
        on_purpose = bool(backend.cpu_setting) or driver.hides_all_on_purpose(node)
        needs = devices.Requirements(options.platform, None)
        for found in devices.vet(node, backend, record.errors, needs, on_purpose):
            yield cases.Judged.of(catalog.DEVICES_FOUND, found)


def _gaps(record: Record, asked: CommandOptions) -> Iterator[str]:
    programs = {(each.call.name, each.ran.devices) for each in record.judge.calls if each.ran.step}
    if len(programs) > 1 and not asked.against:
        yield "The Python between the programs. --against holds a whole run against another."
    if programs and not record.judge.uses_several_devices:
        yield "Any work on several devices, as the command did none."
    if any(each.call.process for each in record.judge.calls):
        yield "Operations outside jit on arrays that span processes."
    if stopped := record.stopped:
        yield f"What the command does after {count(stopped.calls, 'call')} of {stopped.name}."
    elif any(each.breakdown for call in record.judge.calls for each in call.outcomes):
        yield "What the command would have done after its breakdown."
    if record.leftovers:
        yield f"Processes that the command left behind, which were ended: {record.leftovers}."


async def keep(
    judged: Judged,
    record: Record,
    folder: Path,
    options: Options,
    watcher: Watcher,
    python: Interpreter | None,
) -> Judged:
    if judged.result.status != "fail":
        return judged
    own = sorted(record.judge.by_id.get(judged.result.id, ()), key=lambda x: not x.went_wrong)
    drafts = [draft for call in own for draft in call.outcomes[0].events_of(Draft)]
    if written := [draft.path for draft in drafts if os.path.exists(draft.path)]:
        try:
            path = _moved(Path(written[0]), folder, own[0].call.name)
        except OSError as error:
            watcher.unsaved.append(f"cannot save a case in {str(folder)!r}: {error.strerror}")
            return _with_evidence(judged, f"not saved: {error.strerror}")
        if record.backend and record.backend.platform.virtual:
            options = replace(options, devices=len(record.backend.devices))
        line = f"saved with its arguments as {path}{await _alone(path, options, watcher, python)}"
        result = replace(judged.result, facts={**judged.result.facts, "saved": path})
        judged = replace(judged, result=result)
    else:
        watcher.unsaved.extend(f"cannot save a case: {d.problem}" for d in drafts if d.lacks_room)
        reasons = filter(None, (draft.problem for draft in drafts))
        line = f"not saved: {next(reasons, 'it did not fail in any replay')}"
    return _with_evidence(judged, line)


def _with_evidence(judged: Judged, line: str) -> Judged:
    findings = (replace(found, evidence=(*found.evidence, line)) for found in judged.findings)
    return replace(judged, findings=tuple(findings))


def _moved(draft: Path, folder: Path, name: str) -> str:
    """Moves a draft to an unused name, whose prefix keeps it from shadowing a module."""
    name = re.sub(r"\W", "_", name)[:100]
    paths = (folder / f"case_{name}{f'_{n}' * (n > 1)}.py" for n in itertools.count(1))
    path = next(p for p in paths if not any(map(os.path.lexists, (p, p.with_suffix(".npz")))))
    try:
        for suffix in (".npz", ".py"):
            shutil.move(draft.with_suffix(suffix), path.with_suffix(suffix))
    except OSError:
        path.with_suffix(".npz").unlink(missing_ok=True)
        raise
    return str(path)


async def _alone(path: str, options: Options, watcher: Watcher, python: Interpreter | None) -> str:
    quiet, once = watcher.quiet, replace(options, diagnose=False, target="", measures=False)
    runner = CaseRunner(once, quiet, python)
    (result, *_) = (await verify_cases(case_ids([path]), once, quiet, runner)).results
    if result.status == "fail":
        return ", which fails by itself too"
    return f"; by itself that gives '{result.status}'" + f": {result.detail}" * bool(result.detail)
