"""copy.*: jax.device_put between devices, checked bit by bit.

It catches peer-to-peer copies that silently deliver zeros, as they do behind a translating IOMMU.
Copies do not go through NCCL, so a pass says nothing of collectives.
"""

import jax

from jaxcomm.core.task import Devices
from jaxcomm.device import oracles, payloads
from jaxcomm.device.context import Rig
from jaxcomm.models.problem import Array


def both_ways(rig: Rig, large: bool = False) -> None:
    first, second = rig.task.devices
    words = payloads.large_words(rig.platform, 2) if large else payloads.SMALL_WORDS
    for sender, receiver in ((first, second), (second, first)):
        # Each receiver gets a payload of its own, so another pair's leftovers cannot pass for it.
        payload = payloads.bits(rig.task.seed, sender, receiver, words)
        source = rig.copy(f"the host to device {sender}", payload, rig.alone(sender))
        if not _arrived(rig, f"upload to device {sender}", (sender,), source, payload):
            continue
        _poison_free_memory(rig, receiver, payload)
        route = f"device {sender} to device {receiver}"
        copied = rig.copy(route, source, rig.alone(receiver))
        _arrived(rig, f"copy from {route}", (sender, receiver), copied, payload)


def _arrived(rig: Rig, what: str, route: Devices, array: jax.Array, payload: Array) -> bool:
    got, want = rig.read(what, {"payload": array}), {"payload": payload}
    return rig.record(
        what, "bitwise", route, oracles.bitwise(got, want, oracles.origin_finder(want))
    )


def _poison_free_memory(rig: Rig, device: int, like: Array) -> None:
    """device_put picks its own target buffer, most likely the last one freed of that size."""
    rig.place("poison", payloads.poison(like.shape, like.dtype), rig.alone(device)).delete()
