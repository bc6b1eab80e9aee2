"""Proof that a program really was sharded: its collectives, and where its outputs live."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import jax

from jaxcomm.core.events import Facts
from jaxcomm.device.shards import named_leaves

REDUCTIONS = frozenset({"all-reduce", "reduce-scatter"})
ANY_COLLECTIVE = REDUCTIONS | {"all-gather", "all-to-all", "collective-permute"}

# An instruction's opcode, as in "%x = f32[8] all-reduce-start(%y)". GPUs use the async forms.
_OPCODE = re.compile(rf"[\s)]({'|'.join(ANY_COLLECTIVE)})(?:-start)?\(")


class NotSharded(Exception):
    """A program or its result is not laid out as it was asked to be."""


class MemoryGrows(Exception):
    """A device holds more memory after every step."""


def collectives_in(hlo: str | None) -> frozenset[str]:
    return frozenset(_OPCODE.findall(hlo or ""))


def require_collectives(
    program: str, found: frozenset[str], needs: Iterable[Collection[str]]
) -> None:
    """Raises NotSharded unless the program has at least one collective from each set in `needs`."""
    for need in needs:
        if found.isdisjoint(need):
            raise NotSharded(
                f"the compiled {program} holds no {' or '.join(sorted(need))}; "
                f"it holds {', '.join(sorted(found)) or 'no collective'}"
            )


def require_placement(what: str, results: Any, shardings: Any) -> None:
    """Raises NotSharded unless each local device holds exactly the shard that it should."""
    wanted = named_leaves(shardings)
    for name, array in named_leaves(results).items():
        sharding: jax.sharding.Sharding = wanted[name]
        slices = sharding.addressable_devices_indices_map(array.shape)
        shape = sharding.shard_shape(array.shape)
        held = {shard.device: (shard.index, shard.data.shape) for shard in array.addressable_shards}
        if held != {device: (index, shape) for device, index in slices.items()}:
            raise NotSharded(f"{what}: {name} lives on {array.sharding}, not on {sharding}")


def scratch_bytes(executable: jax.stages.Compiled) -> int:
    """Returns the executable's scratch bytes per device, or 0 if the backend does not say."""
    return int(getattr(executable.memory_analysis(), "temp_size_in_bytes", 0))


def facts_of(name: str, collectives: Iterable[str], scratch: int) -> Facts:
    return Facts(collectives={name: tuple(sorted(collectives))}, memory={name: scratch})
