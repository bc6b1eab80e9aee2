"""Which cards CUDA would show, worked out from CUDA_VISIBLE_DEVICES where it cannot be asked."""

import re
from collections.abc import Sequence
from dataclasses import replace

from jaxcomm.core.node import Gpu


def apply_mask(mask: str | None, cards: Sequence[Gpu]) -> tuple[list[Gpu], str | None]:
    """The visible devices in order, and the invalid entry that ended the list, if any.

    `cards` are in PCI order, which CUDA's default order keeps among cards of one model.
    """
    if mask is None:
        return list(cards), None
    visible: list[Gpu] = []
    for entry in (entry.strip() for entry in mask.split(",") if mask.strip()):
        gpu = _resolve(entry, cards)
        if gpu is None:
            return visible, entry
        if gpu in visible:
            return [], entry  # CUDA refuses a mask that names a device twice
        visible.append(gpu)
    return visible, None


def device_with_uuid(prefix: str, cards: Sequence[Gpu]) -> Gpu | None:
    """The one card or MIG slice whose UUID starts like this."""
    slices = [
        replace(card, uuid=part.uuid, name=part.name or card.name)
        for card in cards
        for part in card.mig_slices
    ]
    found = [
        gpu for gpu in (*cards, *slices) if (gpu.uuid or "").lower().startswith(prefix.lower())
    ]
    return found[0] if len(found) == 1 else None


def _resolve(entry: str, cards: Sequence[Gpu]) -> Gpu | None:
    # CUDA reads an index as strtol does, so "1gpu" is 1.
    if index := re.match(r"\+?[0-9]{1,9}", entry):
        return cards[int(index[0])] if int(index[0]) < len(cards) else None
    if old_style_slice := re.fullmatch(r"MIG-(GPU-[^/]+)/\d+/\d+", entry):
        entry = old_style_slice[1]
    return device_with_uuid(entry, cards) if entry.startswith(("GPU-", "MIG-")) else None
