"""python -m tools.target_check [REPORT.json] holds the memory that --target gives against GPU 0.

This file is also the case that is compiled. The exit status is 1 if the figure is over a tenth
away from the most that JAX's allocator held while the step ran on the card.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomm.core.costs import in_bytes

MESH = {"data": 1}
IN_SPECS = ((), ())
OUT_SPECS = None
# A library workspace of 32 MiB, which only the card shows, is a small part of this.
_ROWS, _WIDTH, _LAYERS = 1 << 19, 64, 3
_AGREES = 0.1


def make_args() -> tuple[list[jax.ShapeDtypeStruct], jax.ShapeDtypeStruct]:
    weights = [jax.ShapeDtypeStruct((_WIDTH, _WIDTH), np.float32)] * _LAYERS
    return weights, jax.ShapeDtypeStruct((_ROWS, _WIDTH), np.float32)


def fn(weights: list[jax.Array], rows: jax.Array) -> Any:
    def loss(weights: list[jax.Array]) -> jax.Array:
        x = rows
        for each in weights:
            x = jnp.square(x @ each) / 64
        return jnp.mean(x * x)

    return jax.value_and_grad(loss)(weights)


def _memory_of(compiled: jax.stages.Compiled) -> int:
    sizes = compiled.memory_analysis()
    return sum(getattr(sizes, f"{part}_size_in_bytes") for part in ("argument", "output", "temp"))


def main() -> int:
    card = jax.devices("gpu")[0]
    command = ["verify", __file__, "--target", card.device_kind, "--json", "-"]
    done = subprocess.run([sys.executable, "-m", "jaxcomm", *command], stdout=subprocess.PIPE)
    if done.returncode:
        return 2
    for path in sys.argv[1:]:
        Path(path).write_bytes(done.stdout)
    (cost,) = json.loads(done.stdout)["results"][0]["costs"]
    given = cost["arguments"] + cost["results"] + cost["scratch"]
    arguments = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype)), make_args())
    lowered = jax.jit(fn).lower(*arguments)
    # The autotuner's own buffers would count towards the peak, so it comes afterwards.
    untuned: dict[str, Any] = {"xla_gpu_autotune_level": 0}
    jax.block_until_ready(lowered.compile(untuned)(*arguments))
    if not (peak := (card.memory_stats() or {}).get("peak_bytes_in_use")):
        print("This allocator keeps no peak: unset XLA_PYTHON_CLIENT_ALLOCATOR.", file=sys.stderr)
        return 2
    print(f"--target {cost['target']}: {in_bytes(given)}")
    print(f"peak on the card: {in_bytes(peak)}, a ratio of {given / peak:.3f}")
    print(f"compiled on the card, with autotuning: {in_bytes(_memory_of(lowered.compile()))}")
    return int(abs(given / peak - 1) > _AGREES)


if __name__ == "__main__":
    sys.exit(main())
