"""Reads device arrays back to the host, one shard at a time."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxcomm.device.compat import JaxDevice
from jaxcomm.models.problem import Array


@dataclass(frozen=True)
class HostShard:
    """The part of an array that one device holds."""

    device: int
    index: tuple[slice, ...]
    values: Array
    flaw: str = ""  # if set, why `values` is only a stand-in for the shard's content

    @property
    def origin(self) -> tuple[int, ...]:
        return tuple(part.start or 0 for part in self.index)

    @property
    def label(self) -> str:
        """Returns the slice, such as "[0:4, :]", or an empty string for the whole array."""
        spans = [":" if p.stop is None else f"{p.start or 0}:{p.stop}" for p in self.index]
        return f"[{', '.join(spans)}]" if set(spans) - {":"} else ""


ShardsByLeaf = dict[str, list[HostShard]]


def joined(shards: Sequence[HostShard]) -> Array:
    """Assembles the region that the shards span. Gaps are zeros, and the first replica wins."""
    starts = np.min([shard.origin for shard in shards], 0).astype(int)
    ends = np.max([np.add(shard.origin, shard.values.shape) for shard in shards], 0).astype(int)
    if tuple(ends - starts) == shards[0].values.shape:
        return shards[0].values
    whole = np.zeros(tuple(ends - starts), shards[0].values.dtype)
    for shard in reversed(shards):
        corner = np.subtract(shard.origin, starts)
        whole[tuple(map(slice, corner, corner + shard.values.shape))] = shard.values
    return whole


def named_leaves(tree: Any) -> dict[str, Any]:
    """Returns the leaves of nested dictionaries under names like "grads/layer0/kernel"."""
    flat, _ = jax.tree_util.tree_flatten_with_path(tree)
    return {"/".join(str(entry.key) for entry in path): leaf for path, leaf in flat}


def read(tree: Any, positions: Mapping[JaxDevice, int]) -> ShardsByLeaf:
    """Reads every replica from its own device, as np.asarray on a whole array reads only one."""
    return {
        name: [
            HostShard(positions[shard.device], shard.index, np.asarray(shard.data))
            for shard in array.addressable_shards
        ]
        for name, array in named_leaves(tree).items()
    }


def digest_of(got: ShardsByLeaf) -> str:
    hashed = hashlib.sha1(usedforsecurity=False)
    for name in sorted(got):
        for shard in sorted(got[name], key=lambda each: (each.origin, each.device)):
            hashed.update(shard.values.tobytes())
    return hashed.hexdigest()[:16]
