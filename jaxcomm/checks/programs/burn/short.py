"""ordinal.types and ordinal.memory: brief runs of a burn's work, for the full level."""

import time
from collections.abc import Sequence

from jaxcomm.checks.programs import number_types
from jaxcomm.checks.programs.burn import memory as stored
from jaxcomm.checks.programs.burn import products
from jaxcomm.checks.programs.cards import Cards, Checked
from jaxcomm.checks.programs.number_types import FLOAT32
from jaxcomm.core.events import Comparison, Mismatch, NotTested
from jaxcomm.core.text import name_devices
from jaxcomm.device.context import CheckContext
from jaxcomm.device.room import free_on

_SIDE = 256
_LARGE_MESSAGES, _MEMORY_SECONDS = 16, 2.0
_ROOM_OF_SMALL_BLOCKS = 1 << 30  # which keep to the time


def each_type(context: CheckContext) -> None:
    cards = Cards(context, context.task.devices)
    for kind in number_types.of(cards):
        with number_types.if_supported(context, f"{kind.name} products", kind is not FLOAT32):
            checked = products.Products(cards, kind, _SIDE).step()
            _record(context, f"a product in {kind.name}", checked)


def memory(context: CheckContext) -> None:
    """An experiment covers the memory that a failure had taken, and more while there is time."""
    cards = Cards(context, context.task.devices)
    room, least = stored.room(cards), stored.to_fill_up_to(cards, context.task.taken)
    # Beyond its own limit XLA waits 10 s before it refuses, which could be taken for a hang.
    if (allowed := free_on(cards.mesh.devices)) is not None:
        room = min(room, allowed)
    size = min(room / 2, _LARGE_MESSAGES * context.platform.large_bytes(len(cards.devices)))
    if context.task.taken:
        size = max(stored.most_for_an_experiment(cards, room, least), size)
    blocks = stored.Blocks(cards, min(size, max(least, _ROOM_OF_SMALL_BLOCKS)), least)
    passes = stored.Passes(blocks, size, time.monotonic() + _MEMORY_SECONDS)
    _record(context, "a pattern in memory", passes.step())
    if (lacking := least - passes.tested) > blocks.size:
        gap = f"{lacking >> 20:,} MiB of {name_devices(cards.devices)} that the failure had taken"
        context.emit(NotTested(f"{gap}: a bad cell there could look like a bad link."))


def _record(context: CheckContext, what: str, checked: Sequence[Checked]) -> None:
    worst = {each.device: each for each in sorted(checked, key=lambda each: each.wrong)}
    for device, each in worst.items():
        wrong = Mismatch(what, device, 1, 1, (), "another checksum", "its own", each.detail)
        # A compiler's bug would not spare most blocks of memory.
        runs = [bool(run.wrong) for run in checked if run.device == device]
        physical = 0 < 2 * sum(runs) < len(runs)
        context.emit(Comparison(what, "exact", (device,), (wrong,) * any(runs), physical=physical))
