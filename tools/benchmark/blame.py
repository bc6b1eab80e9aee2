"""Plants seeded faults inside the computation, and scores what the real command makes of them."""

import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxcomm.core.faults import VALUE_KINDS, Fault
from tools.benchmark.scoring import Blame, blame_of

_KINDS = (*VALUE_KINDS, "drop-reduce")
_TRAIN_STEPS = ("shard.data", "shard.tensor", "shard.fsdp", "shard.2d", "pipeline.two-stages")
_CHEAP = ("ordinal.executable", "shard.data", "collective.all-reduce", "copy.pairs")
_LARGE = ("ordinal.large", "collective.large-all-reduce")  # which GPUs get at the quick level
_RATES = (0.003, 0.01, 0.03, 0.1, 0.3)
_SIZES = (16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20)


@dataclass(frozen=True)
class _Case:
    devices: int
    faults: tuple[Fault, ...]
    checks: tuple[str, ...]
    options: tuple[str, ...] = ()

    def run(self) -> Blame:
        words = ["--platform=cpu", f"--devices={self.devices}", *self.options]
        words += [*(f"--only={c}" for c in self.checks), *(f"--inject={f}" for f in self.faults)]
        blame = blame_of([sys.executable, "-m", "jaxcomm", "check", *words])
        if blame.culprits != {fault.target for fault in self.faults}:
            print("not exact:", *words, blame, file=sys.stderr, flush=True)
        return blame


def _fault(rng: random.Random, devices: int, kinds: Sequence[str] = _KINDS) -> Fault:
    """Two in three are of a device."""
    target = rng.sample(range(devices), rng.choice((1, 1, 2)))
    return Fault(rng.choice(kinds), tuple(sorted(target)))


def _cases(rng: random.Random) -> Iterator[tuple[str, list[_Case]]]:
    def one(checks: tuple[str, ...], *options: str, kinds: Sequence[str] = _KINDS) -> _Case:
        devices = rng.randint(2, 8)
        return _Case(devices, (_fault(rng, devices, kinds),), checks, options)

    def two() -> _Case:
        devices = rng.randint(4, 8)
        while True:
            first, second = _fault(rng, devices), _fault(rng, devices)
            # No experiment can show a bad link of a bad device.
            if not (
                set(first.target) <= set(second.target) or set(second.target) <= set(first.target)
            ):
                return _Case(devices, (first, second), _CHEAP)

    def changed(case: _Case, rate: float = 1.0, min_size: int = 0) -> _Case:
        return replace(case, faults=(replace(case.faults[0], rate=rate, min_size=min_size),))

    yield "Steady, seen in one train step", [one((rng.choice(_TRAIN_STEPS),)) for _ in range(30)]
    yield "Steady, two at once", [two() for _ in range(18)]
    yield (
        "Intermittent, with `--soak 10s`",
        [changed(one(_CHEAP, "--soak=10s"), rate=rate) for rate in _RATES * 4],
    )
    yield "Size-dependent", [changed(one(_CHEAP + _LARGE), min_size=size) for size in _SIZES * 3]
    yield (
        "Hangs and crashes",
        [one(_CHEAP, "--timeout=1", kinds=("hang", "crash")) for _ in range(8)],
    )


def measure() -> Iterator[Sequence[str]]:
    yield (
        "Faults",
        "Planted",
        "Caught",
        "Blamed exactly",
        "Healthy parts accused",
        "Called a compiler bug",
        "Time to blame, median and longest",
    )
    for name, cases in _cases(random.Random(0)):
        runs = [({fault.target for fault in case.faults}, case.run()) for case in cases]
        failed = [(targets, blame) for targets, blame in runs if blame.verdict == "fail"]
        times = [blame.seconds for _, blame in failed]
        counts = (
            sum(len(targets) for targets, _ in runs),
            sum(len(targets) for targets, _ in failed),
            sum(len(targets & blame.culprits) for targets, blame in runs),
            sum(len(blame.culprits - targets) for targets, blame in runs),
            sum("compiler-bug" in blame.causes for _, blame in runs),
        )
        yield (name, *map(str, counts), f"{statistics.median(times):.0f} s, {max(times):.0f} s")
