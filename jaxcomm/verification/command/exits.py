"""Judges how the user's command ended."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxcomm.core import catalog
from jaxcomm.core.causes import finding
from jaxcomm.core.text import count
from jaxcomm.diagnosis import evidence
from jaxcomm.engine.watch import describe_exit
from jaxcomm.verification.cases import Judged
from jaxcomm.verification.command.follow import Record
from jaxcomm.verification.command.stalls import stacks_of
from jaxcomm.verification.events import CUT_SHORT, ENDING_SIGNALS, RaisesSharded

# A shell, and a script that handles a signal, give 128 plus its number.
_AS_ASKED = {0, *(status for number in ENDING_SIGNALS for status in (-number, 128 + number))}
_QUOTED = 60  # characters of an error that must be in the command's output, if it ended it
_ADVICE_FOR_A_REFUSAL = (
    "No card is at fault. If the error is about the shardings that the script asks for, mend "
    "those. Otherwise try another JAX release, and report it to JAX."
)


def of_its_end(
    record: Record, judged: Sequence[Judged], is_cancelled: bool, one_device_will_do: bool
) -> Iterator[Judged]:
    """One side of a gate, or a run for a target, is of use on one device too."""
    ran_enough = record.judge.calls if one_device_will_do else record.judge.uses_several_devices
    lines = tuple(evidence.log_lines(record.errors, "the command's errors"))
    broke_down = any(call.outcomes[0].breakdown for call in record.judge.calls)
    if (
        not is_cancelled
        and broke_down
        and any(j.result.status in ("fail", "error") for j in judged)
    ):
        return  # that call's finding already says why the command ended
    if failure := _after_a_signal(record) if is_cancelled else failure_of(record):
        for name, refusal in record.judge.refusals.items():
            if refusal.error.partition(": ")[2][:_QUOTED] in record.errors and not is_cancelled:
                yield _of_a_refusal(f"verify.{name}", refusal, lines)
                return
        stacks = stacks_of(record.whereabouts[:1] if record.silence else ())
        found = finding("command-failed", f"the command {failure}", evidence=(*stacks, *lines))
    elif is_cancelled:
        return
    elif not ran_enough and not record.tested:  # a lost patch may have hidden them
        seen = record.backend and count(len(record.backend.devices), "device")
        why = f"JAX had {seen}" if seen else "it called no jit, pmap or shard_map that jaxcomm saw"
        summary = f"the command ran no program on several devices: {why}"
        found = finding("no-program", summary, evidence=lines)
    elif (stopped := record.stopped) and (not stopped.is_a_step or _may_be_early(record)):
        what = "runs on one device" if stopped.is_a_step else "is not a train step"
        summary = f"--steps ended the command in {stopped.name}, which {what}"
        found = finding("weak-reference", summary, "warn")
        found = replace(found, advice="If training had yet to start, raise --steps or omit it.")
    elif record.never_stops or record.silence:
        why = "it kept starting again" if record.never_stops else "its threads did not end"
        found = finding("command-failed", f"after --steps the command was ended, as {why}", "warn")
        found = replace(found, advice="The verdict stands. Let SystemExit end the script.")
    else:
        return
    yield Judged.of(catalog.COMMAND, found)


def _may_be_early(record: Record) -> bool:
    """A step on one device, in a script that shards other work, may only prepare the real one."""
    shards = any(len(each.ran.devices) > 1 for each in record.judge.calls)
    return bool(record.stopped and record.stopped.is_alone and shards)


def _of_a_refusal(id_: str, refusal: RaisesSharded, lines: tuple[str, ...]) -> Judged:
    summary = f"{id_}: it works on one device, but sharded it raises {refusal.error}"
    found = finding("runtime-error", summary, evidence=lines)
    return Judged.of(id_, replace(found, advice=_ADVICE_FOR_A_REFUSAL))


def _after_a_signal(record: Record) -> str:
    if record.killed:
        return f"was killed in its clean-up, as {record.killed}"
    if record.last_status in _AS_ASKED:
        return ""
    return f"failed in its clean-up: it {_exit(record.last_status)}"


def failure_of(record: Record) -> str:
    if record.stopped:
        return "" if record.never_stops else _after_its_steps(record)
    if record.silence:
        return f"was ended, as it called no function of JAX and {record.silence.detail}"
    return _exit(record.status) if record.status else ""


def _after_its_steps(record: Record) -> str:
    """Goes by what each stopped process said, as a wrapper may exit with any status."""
    ends = list(record.cleaned_up.values())
    if failed := [end.status for end in ends if end and end.status != CUT_SHORT]:
        return f"failed in its clean-up: it {_exit(failed[0])}"
    if record.silence:
        is_done = all(ends) and any(end and end.waits_for_threads for end in ends)
        return "" if is_done else f"was killed in its clean-up, as it {record.silence.detail}"
    status = record.status or 0
    if status not in _AS_ASKED and not 0 <= status <= 128:
        return f"did not finish its clean-up: it {_exit(status)}"
    return "" if all(ends) else "did not finish its clean-up: one of its processes was killed"


def _exit(status: int | None) -> str:
    is_a_signal = status is not None and 128 < status < 128 + signal.NSIG
    return describe_exit(128 - (status or 0) if is_a_signal else status)[1]
