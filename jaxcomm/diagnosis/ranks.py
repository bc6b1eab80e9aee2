"""Which rank's breakdown caused the others. The first to print an error is usually a victim."""

from dataclasses import replace

from jaxcomm.core.text import name_devices
from jaxcomm.core.trial import Breakdown, Trial

# JAX ends a healthy process with these words when a peer is gone.
_VICTIMS_WORDS = ("Terminating process because the JAX distributed service", "Coordination service")
_PEER_ERRORS = ("closed by peer", "reset by peer", "remote process exited", "Socket closed")


def root_breakdown(trial: Trial) -> Breakdown | None:
    """The one breakdown that stands for the trial, with the part that each rank played in it."""
    broken = {n: o.breakdown for n, o in enumerate(trial.outcomes) if o.breakdown}
    if len(trial.outcomes) == 1 or not broken:
        return broken.get(0)
    least = min(map(_innocence, broken.values()))
    guilty = {rank: each for rank, each in broken.items() if _innocence(each) == least}
    first = next(iter(guilty.values()))
    involved = dict.fromkeys(device for each in guilty.values() for device in each.phase.devices)
    roles = [f"{_name(trial, rank)} {_role(each, rank in guilty)}" for rank, each in broken.items()]
    return replace(
        first,
        phase=replace(first.phase, devices=tuple(involved)),
        ranks=(_pattern(trial, guilty), *roles),
    )


def _innocence(breakdown: Breakdown) -> int:
    if breakdown.ending in ("killed", "stopped", "flood"):
        return 0
    if breakdown.ending == "crash":
        return 4 if any(words in breakdown.log for words in _VICTIMS_WORDS) else 1
    if breakdown.ending == "raised":
        return 4 if any(words in breakdown.detail for words in _PEER_ERRORS) else 2
    if breakdown.ending == "hang" and breakdown.phase.kind != "wait":
        return 3
    return 5 if breakdown.ending != "abandoned" else 6


def _pattern(trial: Trial, guilty: dict[int, Breakdown]) -> str:
    first = next(iter(guilty.values()))
    who = " and ".join(_name(trial, rank) for rank in list(guilty)[:4])
    if first.cause == "collective-mismatch":
        return "the ranks are in different operations"
    if first.ending in ("crash", "killed"):
        return f"{who} died"
    if first.ending != "hang":
        return f"{who} {'was stopped' if first.ending == 'stopped' else 'broke down'}"
    own = {device for rank in guilty for device in trial.task.groups[rank]}
    if any(not own.isdisjoint(b.phase.devices) and _spans_ranks(trial, b) for b in guilty.values()):
        return "the ranks all arrived at the operation, and it still hangs"
    return f"{who} never arrived"


def _spans_ranks(trial: Trial, breakdown: Breakdown) -> bool:
    return sum(not set(g).isdisjoint(breakdown.phase.devices) for g in trial.task.groups) > 1


def _name(trial: Trial, rank: int) -> str:
    return f"rank {rank} ({name_devices(trial.task.groups[rank])})"


def _role(breakdown: Breakdown, guilty: bool) -> str:
    return f"{'was' if guilty else 'is a victim; it was'} in phase '{breakdown.phase.name}'"
