"""The order of an acceptance. It ends after the first stage that fails."""

from collections.abc import Iterator, Sequence

from jaxcomm.core import catalog
from jaxcomm.core.catalog import Check
from jaxcomm.core.node import Machine
from jaxcomm.core.options import Options

_OF_FAMILIES = {"ordinal": 0, "mixed": 1, "copy": 1, "collective": 1, "p2p": 1}
_WHOLE_PROGRAMS, _TIMED, _BURN = 2, 3, 4


def stages_of(checks: Sequence[Check]) -> list[list[Check]]:
    """Each card comes first, then the links, whole programs, the links' speed and the burn."""
    stages = ([check for check in checks if _stage(check) == n] for n in range(_BURN + 1))
    return [stage for stage in stages if stage]


def _stage(check: Check) -> int:
    if check in catalog.BURN:
        return _BURN
    return _TIMED if check.timed else _OF_FAMILIES.get(check.family, _WHOLE_PROGRAMS)


def not_accepted(options: Options, machine: Machine, expects_a_mix: bool) -> Iterator[str]:
    """Yields what an acceptance leaves open, beside what its checks do."""
    if not options.expect:
        yield "Whether the cards are those that were ordered: give --expect."
    if expects_a_mix:
        yield "One sharded program over all models: XLA refuses it, so give each its own mesh."
    if not options.min_busbw and len(machine.devices) > 1:
        yield "Whether a node's links are all too slow: give --min-busbw in a run on it alone."
