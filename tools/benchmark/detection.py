"""Which faults jaxcomm's judgements catch, and which a fixed tolerance of 1e-4 does.

Each trial damages one device's share of one gradient of the fully sharded step. That layout has
no replicas, so comparing them cannot help.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxcomm.checks.programs import training
from jaxcomm.checks.programs.layouts import LAYOUTS
from jaxcomm.core.faults import Fault
from jaxcomm.core.task import Task
from jaxcomm.device import backend, oracles, planted
from jaxcomm.device.context import CheckContext
from jaxcomm.device.shards import ShardsByLeaf, named_leaves
from jaxcomm.engine import environment
from jaxcomm.engine.requests import StartBackend
from jaxcomm.engine.worker.channel import NoSupervisor
from jaxcomm.models.problem import Array, Problem

_TRIALS = 200
_DEVICES = tuple(range(8))
_FIXED_TOLERANCE = 1e-4

# Takes a share, the same share under the seed before, and a source of randomness.
Damage = Callable[[Array, Array, np.random.Generator], Array]


def _flip(bits: range) -> Damage:
    return lambda values, _, rng: planted.flip_bit(values, rng, bits)


def _scale(error: float) -> Damage:
    return lambda values, _, __: planted.scale(values, error)


_DAMAGES: dict[tuple[str, str], Damage] = {
    ("bitflip", "one of bits 0 to 7"): _flip(range(8)),
    ("bitflip", "one of bits 8 to 15"): _flip(range(8, 16)),
    ("bitflip", "one of bits 16 to 22"): _flip(range(16, 23)),
    ("bitflip", "exponent or sign"): _flip(range(23, 32)),
    **{("scale", f"1 + {error:.0e}"): _scale(error) for error in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)},
    ("nan", "one element"): functools.partial(planted.damage_values, "nan"),
    **{
        (kind, "the whole shard"): functools.partial(planted.damage_values, kind)
        for kind in ("bf16", "zeros", "stale", "swap")
    },
}


class _Step:
    """The fully sharded step on one kind of data."""

    def __init__(self, machine: backend.WorkerDevices, seed: int, exact: bool) -> None:
        context = CheckContext(machine, Task("shard.fsdp", (_DEVICES,), seed), NoSupervisor())
        self.bound = training.calibrate(context, Problem(exact), _DEVICES)
        results, answer = next(training.train(context, Problem(exact), LAYOUTS["fsdp"], _DEVICES))
        self.got, self.want = context.read("results", results), named_leaves(answer)

    def damaged(self, how: Damage, earlier: "_Step", seed: int) -> ShardsByLeaf:
        rng = np.random.default_rng(seed)
        leaf, device = f"grads/layer{rng.integers(4)}/kernel", rng.integers(len(_DEVICES))
        shares = list(self.got[leaf])
        values = how(shares[device].values, earlier.got[leaf][device].values, rng)
        shares[device] = replace(shares[device], values=values)
        return {**self.got, leaf: shares}

    def is_caught(self, got: ShardsByLeaf) -> bool:
        if self.bound is None:
            return bool(oracles.exact(got, self.want))
        return bool(oracles.within(got, self.want, self.bound))

    def fails_fixed_tolerance(self, got: ShardsByLeaf) -> bool:
        return not all(
            np.allclose(s.values, self.want[name][s.index], _FIXED_TOLERANCE, _FIXED_TOLERANCE)
            for name, shares in got.items()
            for s in shares
        )


def measure() -> Iterator[Sequence[str]]:
    os.environ.update(environment.for_workers(os.environ, len(_DEVICES), cpu_only=True))
    healthy = backend.start(StartBackend(), NoSupervisor())
    dropped = ("drop-reduce", "one of 8 contributions")
    caught: dict[tuple[str, str], list[tuple[bool, ...]]] = {r: [] for r in (*_DAMAGES, dropped)}

    def score(row: tuple[str, str], steps: list[_Step], got: list[ShardsByLeaf]) -> None:
        exact, calibrated = (step.is_caught(g) for step, g in zip(steps, got, strict=True))
        fixed = steps[1].fails_fixed_tolerance(got[1])
        assert exact, f"the exact test has missed {row}"
        caught[row].append((calibrated, fixed))

    earlier = [_Step(healthy, _TRIALS, exact) for exact in (True, False)]
    for seed in range(_TRIALS):
        steps = [_Step(healthy, seed, exact) for exact in (True, False)]
        for row, how in _DAMAGES.items():
            score(
                row, steps, [s.damaged(how, e, seed) for s, e in zip(steps, earlier, strict=True)]
            )
        faulty = replace(healthy, faults=(Fault("drop-reduce", (seed % len(_DEVICES),)),))
        score(dropped, steps, [_Step(faulty, seed, exact).got for exact in (True, False)])
        earlier = steps
    yield ("Fault", "Size", "Caught by the calibrated test", "By a fixed 1e-4")
    for (kind, size), trials in caught.items():
        yield (f"`{kind}`", size, *(f"{share:.0%}" for share in np.mean(trials, axis=0)))
