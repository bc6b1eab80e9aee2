"""Names the processes that a hung call is waiting for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jaxcomm.core.report import Finding
from jaxcomm.core.text import some
from jaxcomm.verification.events import Whereabouts

_STACKS_SHOWN = 2
_ADVICE = (
    "No device is at fault: the other processes wait for this one. Look at its stack. A slow or "
    "empty input queue, or a branch that only some processes take, are the usual reasons."
)


def with_the_absent(found: Finding, whereabouts: Sequence[Whereabouts]) -> Finding:
    """Adds to a hang the processes that never began the call, or else shows where all wait."""
    if found.cause != "hang" or not whereabouts:
        return found
    name = found.checks[0].removeprefix("verify.")
    # Of several jobs, one after another, the last one hung.
    latest = {each.process: each for each in whereabouts}
    begun = {n: latest[n].begun.get(name, 0) for n in sorted(latest)}
    # Calls are queued, so one that waits for its own last call may be behind through no fault.
    free = (n for n in begun if not latest[n].waits_for_devices)
    absent = [n for n in free if begun[n] < max(begun.values())]
    if not absent:
        return replace(found, evidence=(*found.evidence, *stacks_of(whereabouts[:1])))
    first = min(begun[n] for n in absent)
    absent = [n for n in absent if begun[n] == first]
    who = f"process {absent[0]}" if len(absent) == 1 else f"processes {some(map(str, absent))}"
    lines = tuple(stacks_of(latest[n] for n in absent[:_STACKS_SHOWN]))
    summary = f"{found.checks[0]}: {who} never began call {first + 1:,}, so the others hang"
    return replace(found, summary=summary, evidence=(*lines, *found.evidence), advice=_ADVICE)


def stacks_of(whereabouts: Iterable[Whereabouts]) -> Iterator[str]:
    for each in (each for each in whereabouts if each.stack):
        whose = f"the stack of process {each.process}" if each.processes > 1 else "its stack"
        yield from (f"{whose}, innermost call first:", *(f"  {frame}" for frame in each.stack))
