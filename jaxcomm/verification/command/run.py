"""One run of the user's command."""

import contextlib
import os
import shlex
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from jaxcomm.core import catalog, causes, conclusion
from jaxcomm.core.causes import finding
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.errors import UsageError
from jaxcomm.core.node import Machine, Node
from jaxcomm.core.options import Options
from jaxcomm.core.report import Finding, Report, Result
from jaxcomm.core.text import count
from jaxcomm.core.values import KEPT_STEPS
from jaxcomm.diagnosis import evidence
from jaxcomm.engine.watch import Watcher, describe_exit
from jaxcomm.node import devices
from jaxcomm.node.rules import driver
from jaxcomm.node.run import survey_node
from jaxcomm.verification import cases
from jaxcomm.verification.command import saving
from jaxcomm.verification.command.follow import Record, follow
from jaxcomm.verification.command.process import Command
from jaxcomm.verification.command.results import judge_calls
from jaxcomm.verification.events import Observe


@dataclass(frozen=True)
class CommandOptions:
    steps: int | None = None
    mesh_dependent: bool = False  # on purpose
    save: Path | None = None

    def flags(self) -> list[str]:
        steps = ["--steps", str(self.steps)] if self.steps else []
        return steps + ["--mesh-dependent"] * self.mesh_dependent


async def verify_command(
    command: Command, asked: CommandOptions, options: Options, watcher: Watcher
) -> Report:
    invocation = Invocation.now("verify", options.strict)
    if options.cpu_only:
        command = replace(command, environment={**command.environment, "JAX_PLATFORMS": "cpu"})
    with contextlib.ExitStack() as stack:
        drafts = asked.save and tempfile.TemporaryDirectory(prefix=".drafts-", dir=asked.save)
        folder = os.path.abspath(stack.enter_context(drafts)) if drafts else None
        settings = Observe("", options.devices, options.diagnose, asked.mesh_dependent)
        record = await follow(command, replace(settings, steps=asked.steps, drafts=folder), watcher)
        if command.python and (
            others := record.prefixes - {os.path.realpath(command.python.prefix)}
        ):
            raise UsageError(
                f"the command ran JAX from {min(others)}, and not from {command.python.prefix}: "
                "start it with python, or let it find python on PATH"
            )
        machine = devices.machine_of(Node(), record.backend, os.environ.get("CUDA_VISIBLE_DEVICES"))
        judged = judge_calls(record.calls, machine)
        if asked.save:
            judged = [
                await saving.keep(each, record, asked.save, options, watcher, command.python)
                for each in judged
            ]
    judged += [each async for each in _of_devices(record, options, watcher)]
    judged += [] if watcher.cancellation.reason else _of_its_end(record, judged)
    watcher.progress.begin(machine, [each.result.id for each in judged])
    flags = [*options.flags("platform", "devices"), *asked.flags()]
    rerun = shlex.join(["jaxcomm", "verify", *flags, "--", *command.words])
    return conclusion.conclude(
        invocation,
        machine,
        [each.result for each in judged],
        [replace(found, rerun=rerun) for each in judged for found in each.findings],
        watcher.cancellation.reason,
        not_tested=[*_gaps(record, machine), *(g for j in judged for g in j.not_tested)],
        seconds=watcher.cancellation.elapsed,
    )


async def _of_devices(
    record: Record, options: Options, watcher: Watcher
) -> AsyncIterator[cases.Judged]:
    """Virtual devices must not hide that JAX has lost its GPUs."""
    backend = record.backend
    if backend and backend.platform.virtual and not options.cpu_only:
        node = await survey_node(watcher)
        on_purpose = bool(backend.cpu_setting) or driver.hides_all_on_purpose(node)
        needs = devices.Requirements(options.platform, None)
        for found in devices.vet(node, backend, record.errors, needs, on_purpose):
            yield _judged(catalog.DEVICES_FOUND, found)


def _of_its_end(record: Record, judged: list[cases.Judged]) -> Iterator[cases.Judged]:
    lines = tuple(evidence.log_lines(record.errors, "the command's errors"))
    if any(call.outcomes[0].breakdown for call in record.calls) and any(
        each.result.status in ("fail", "error") for each in judged
    ):
        return  # that says why it ended
    if record.silent_for:
        summary = (
            f"the command called no function of JAX for {record.silent_for:g} s, so it was ended"
        )
        yield _judged(catalog.COMMAND, finding("command-failed", summary, evidence=lines))
    elif record.status and not record.stopped:
        summary = f"the command {describe_exit(record.status)[1]}"
        yield _judged(catalog.COMMAND, finding("command-failed", summary, evidence=lines))
    elif not record.calls:
        seen = record.backend and count(len(record.backend.devices), "device")
        why = f"JAX had {seen}" if seen else "it called no jit, pmap or shard_map that jaxcomm saw"
        summary = f"the command ran no program on several devices: {why}"
        yield _judged(catalog.COMMAND, finding("no-program", summary, evidence=lines))
    elif record.stopped and not record.stopped.is_a_step:
        summary = f"--steps ended the command in {record.stopped.name}, which is no train step"
        found = finding("weak-reference", summary, "warn", checks=(catalog.COMMAND,))
        found = replace(found, advice="If it was still to train, raise --steps or leave that out.")
        yield cases.Judged(Result(catalog.COMMAND, "warn", summary), (found,))


def _judged(id_: str, found: Finding) -> cases.Judged:
    result = Result(id_, "error" if causes.of(found.cause).no_verdict else "fail", found.summary)
    return cases.Judged(result, (replace(found, checks=(id_,)),))


def _gaps(record: Record, machine: Machine) -> Iterator[str]:
    yield from cases.untested(machine)
    if record.calls:
        yield f"The calls of each program after its first {KEPT_STEPS}, and programs on one device."
    if stopped := record.stopped:
        yield f"What the command does after {count(stopped.calls, 'call')} of {stopped.name}."
    elif any(each.breakdown for call in record.calls for each in call.outcomes):
        yield "What the command would have done after its breakdown."
