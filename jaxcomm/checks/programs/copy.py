"""copy.*: jax.device_put between devices, checked bit by bit.

It catches peer-to-peer copies that silently deliver zeros, as they do behind a translating IOMMU.
Copies do not go through NCCL, so a pass says nothing of collectives.
"""

from itertools import product

import jax
import jax.numpy as jnp

from jaxcomm.core.events import Mismatch
from jaxcomm.core.task import Devices
from jaxcomm.device import oracles, payloads
from jaxcomm.device.context import CheckContext
from jaxcomm.models.problem import Array

# On cards, small and large copies take different paths.
_WORDS_BETWEEN_CARDS = 2 << 20
_WORDS_USED_AT_ONCE = (payloads.SMALL_WORDS, 1 << 18)
_ROUNDS_USED_AT_ONCE = 3


def both_ways(context: CheckContext, large: bool = False) -> None:
    if large:
        _both_ways(context, payloads.large_words(context.platform, 2))
        return
    _both_ways(context, payloads.SMALL_WORDS)
    if not context.platform.virtual:
        _both_ways(context, _WORDS_BETWEEN_CARDS)


def _both_ways(context: CheckContext, words: int) -> None:
    first, second = context.task.devices
    for sender, receiver in ((first, second), (second, first)):
        # Each receiver gets a payload of its own, so another pair's leftovers cannot pass for it.
        context.phase("make a payload", "host")
        payload = payloads.bits(context.task.seed, sender, receiver, words)
        source = context.copy(f"the host to device {sender}", payload, context.alone(sender))
        _poison_free_memory(context, receiver, payload)
        route = f"device {sender} to device {receiver}"
        copied = context.copy(route, source, context.alone(receiver))
        _judge_copy(context, f"copy from {route}", (sender, receiver), (source, copied), payload)


def used_at_once(context: CheckContext) -> None:
    """Reads the copy by a kernel, as a job does. A read by the host would wait for late bytes."""
    first, second = context.task.devices
    for (sender, receiver), words in product(
        ((first, second), (second, first)), _WORDS_USED_AT_ONCE
    ):
        route, there = f"device {sender} to device {receiver}", context.alone(receiver)
        payload = payloads.bits(context.task.seed, receiver, 0, words)
        own = context.place("a payload", payload, there)
        program = context.compile("a kernel after a copy", jnp.invert, (own,), there)
        wrong = _mismatches(context, program.name, context.run(program, own), ~payload)
        if not context.record(program.name, "bitwise", (receiver,), wrong):
            continue
        for round_ in range(_ROUNDS_USED_AT_ONCE):
            payload = payloads.bits(context.task.seed + round_, sender, receiver + 1, words)
            source = context.place("a payload", payload, context.alone(sender))
            _poison_free_memory(context, receiver, payload)
            copied = context.copy(route, source, there, wait=False)
            seen = context.run(program, copied, senders=(sender,))
            what = f"kernel after a copy from {route}"
            _judge_copy(context, what, (sender, receiver), (source, seen), payload, inverted=True)


def _judge_copy(
    context: CheckContext,
    what: str,
    route: Devices,
    ends: tuple[jax.Array, jax.Array],
    payload: Array,
    inverted: bool = False,
) -> None:
    """A wrong copy counts against its link only if the sender held the payload right."""
    wrong = _mismatches(context, what, ends[1], ~payload if inverted else payload)
    upload = f"upload to device {route[0]}"
    at_the_sender = _mismatches(context, upload, ends[0], payload) if wrong else ()
    if context.record(upload, "bitwise", route[:1], at_the_sender):
        context.record(what, "bitwise", route, wrong)


def _mismatches(
    context: CheckContext, what: str, array: jax.Array, payload: Array
) -> tuple[Mismatch, ...]:
    got, want = context.read(what, {"payload": array}), {"payload": payload}
    return oracles.bitwise(got, want, oracles.origin_finder(want))


def _poison_free_memory(context: CheckContext, device: int, like: Array) -> None:
    """Poisons the buffer that device_put will likely pick: the last one freed of that size."""
    context.place("poison", payloads.poison(like.shape, like.dtype), context.alone(device)).delete()
