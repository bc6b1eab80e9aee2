"""Puts wrong values and breakdowns into words."""

import os
import re

import jaxcomm
from jaxcomm.core.events import Breakdown, Comparison, Mismatch
from jaxcomm.core.redaction import redact
from jaxcomm.core.text import clip, count, name_devices
from jaxcomm.engine import worker_logs

_DEVICES_SHOWN = 2
_FRAMES_SHOWN = 6
_LOG_LINES_SHOWN = 6
_NATIVE_FRAME = re.compile(r" +@ +0x|\*\*\* Check failure stack trace")
_PACKAGE = os.path.dirname(jaxcomm.__file__)
_FOLDERS = "|".join(map(re.escape, (_PACKAGE, os.path.realpath(_PACKAGE))))
_PLUMBING = r'<frozen |[^"]*/contextlib\.py"'
# This also matches the source lines that a traceback quotes under the frame.
_OWN_FRAME = re.compile(rf'^  File "(?:(?:{_FOLDERS})/|{_PLUMBING}).*\n?(?:    .*\n?)*', re.M)


def headline(evidence: Comparison | Breakdown) -> str:
    if isinstance(evidence, Comparison):
        wrong_devices = name_devices(mismatch.device for mismatch in evidence.mismatches)
        problem = "replicas differ" if evidence.method == "replicas" else "wrong values"
        return f"{evidence.what}: {problem} on {wrong_devices}"
    phase = evidence.phase
    where = f"in phase '{phase.name}'"
    if phase.devices:
        where += f" on {name_devices(phase.devices)}"
    if evidence.ending == "raised":
        return f"{where}: {clip(evidence.detail.strip().partition(chr(10))[0], 400)}"
    return f"{where}, the worker {evidence.detail}"


def details(evidence: Comparison | Breakdown) -> list[str]:
    if isinstance(evidence, Breakdown):
        return [*evidence.ranks, *_stack(evidence), *log_lines(evidence.log)]
    lines = [_mismatch(mismatch) for mismatch in evidence.mismatches[:_DEVICES_SHOWN]]
    if evidence.unordered:
        lines.append("they left the sender right, and arrive right if the host waits for each hop")
    if evidence.bound is not None:
        error = "not finite" if evidence.error is None else f"{evidence.error:.2g}"
        lines.append(f"the relative error is {error}; the bound is {evidence.bound:.2g}")
    return lines


def _mismatch(wrong: Mismatch) -> str:
    place = f" at {list(wrong.index)}" if wrong.index else ""
    pattern = f" ({wrong.pattern})" if wrong.pattern else ""
    shard = f" shard {wrong.shard}" if wrong.shard else ""
    more = {0: "", 1: "; 1 more leaf is wrong"}.get(
        wrong.other_leaves, f"; {wrong.other_leaves} more leaves are wrong"
    )
    return (
        f"{wrong.leaf}{shard} on device {wrong.device}: {wrong.wrong:,} of "
        f"{count(wrong.total, 'element')} wrong{pattern}; "
        f"worst{place}: got {wrong.got}, expected {wrong.want}{more}"
    )


def _stack(breakdown: Breakdown) -> list[str]:
    """Returns the innermost frames of the thread that ran the check, without jaxcomm's own.

    The report holds the whole stack.
    """
    if breakdown.ending == "raised":
        frames = _frames(breakdown.stack)[::-1]
    else:
        # faulthandler separates threads by blank lines, and lists the main thread last.
        frames = next(filter(None, map(_frames, reversed(breakdown.stack.split("\n\n")))), [])
    foreign = [frame.strip() for frame in frames if not _OWN_FRAME.match(frame)]
    shown = [f"  {clip(frame)}" for frame in foreign[:_FRAMES_SHOWN]]
    if frames and not shown:
        return ["the stack is all in jaxcomm; a saved report has it in full"]
    return ["stack, innermost call first:", *shown] if shown else []


def own_frames(traceback: str) -> tuple[str, ...]:
    """Returns the innermost frames of a failure of jaxcomm's own code."""
    return tuple(clip(frame.strip()) for frame in _frames(traceback)[-2:])


def _frames(stack: str) -> list[str]:
    return [line for line in stack.splitlines() if line.startswith('  File "')]


def log_lines(log: str, title: str = "the worker's log") -> list[str]:
    if warnings := worker_logs.nccl_warnings(log):
        return [
            "NCCL's own warnings:",
            *(f"  {clip(line)}" for line in warnings[:_LOG_LINES_SHOWN]),
        ]
    # XLA follows its reason for an abort with dozens of native frames.
    said = _OWN_FRAME.sub("", redact(log)).splitlines()
    said = [line for line in said if line.strip() and not _NATIVE_FRAME.match(line)]
    lines = [f"  {clip(line)}" for line in said]
    return [f"end of {title}:", *lines[-_LOG_LINES_SHOWN:]] if lines else []
