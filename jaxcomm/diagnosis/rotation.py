"""What two failures of the same work show when the devices have changed places between them."""

from jaxcomm.core import catalog
from jaxcomm.core.events import Comparison, Mismatch
from jaxcomm.diagnosis.observations import Observation

# Any card that goes wrong can turn a result into one of these, from any place in the mesh.
_VALUES_THAT_ABSORB = frozenset({"nan", "inf", "-inf", "0", "-0", "0x00000000"})


def follows_card(first: Observation, second: Observation) -> bool:
    """Data that was only moved does not count: its receiver may have kept a bad sender."""
    moved = first.moved_data or catalog.between(first.task)
    on_one_device = len(first.wrong_devices) == 1 < len(first.devices)
    same = first.part == second.part and first.wrong_devices == second.wrong_devices
    return on_one_device and same and not moved and _all_changed_places(first, second)


def follows_place(first: Observation, second: Observation) -> bool:
    here, there = _by_place(first), _by_place(second)
    # Where several devices are wrong, a bad card may have spread it; then the values would differ.
    at_one_place = here.keys() == there.keys() and len(here) == 1 < len(first.devices)
    return _all_changed_places(first, second) and (at_one_place or same_damage(first, second))


def same_damage(first: Observation, second: Observation) -> bool:
    """The same wrong values at the same places, and not of a kind that any fault would leave."""
    here, there = (
        {place: (wrong.leaf, wrong.index, wrong.got) for place, wrong in _by_place(each).items()}
        for each in (first, second)
    )
    return here == there and any(got not in _VALUES_THAT_ABSORB for _, _, got in here.values())


def _all_changed_places(first: Observation, second: Observation) -> bool:
    return all(a != b for a, b in zip(first.devices, second.devices, strict=True))


def _by_place(failure: Observation) -> dict[int, Mismatch]:
    assert isinstance(failure.evidence, Comparison)
    return {failure.devices.index(wrong.device): wrong for wrong in failure.evidence.mismatches}
