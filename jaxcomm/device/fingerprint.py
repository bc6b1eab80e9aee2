"""What a later run can be compared with: the values that a program gave, and its size."""

import hashlib

import jax

from jaxcomm.device.shards import ShardsByLeaf


def digest(got: ShardsByLeaf) -> str:
    hashed = hashlib.sha1(usedforsecurity=False)
    for name in sorted(got):
        for share in sorted(got[name], key=lambda share: (share.origin, share.device)):
            hashed.update(share.values.tobytes())
    return hashed.hexdigest()[:16]


def memory(name: str, executable: jax.stages.Compiled) -> dict[str, int]:
    """The bytes of scratch memory that it needs on each device, where the backend says."""
    size = getattr(executable.memory_analysis(), "temp_size_in_bytes", None)
    return {} if size is None else {name: int(size)}
