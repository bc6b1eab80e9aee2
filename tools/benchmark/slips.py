"""What verify makes of sharding slips and of healthy programs, without an expected answer."""

import multiprocessing
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from jaxcomm.engine import environment


def measure() -> Iterator[Sequence[str]]:
    os.environ.update(environment.for_workers(os.environ, 8, cpu_only=True))
    from tools.benchmark.samples.healthy import HEALTHY
    from tools.benchmark.samples.slips import SLIPS

    yield ("Programs", "Pass", "Warn", "Fail", "No verdict")
    kinds: dict[str, list[str | None]] = {
        "healthy programs": [*HEALTHY, None],
        "slips in a transformer step": list(SLIPS),
    }
    # A process for each, as JAX keeps something of every program that it has compiled.
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        for kind, names in kinds.items():
            tally = Counter(pool.map_async(verdict_on, names, chunksize=1).get(timeout=7200))
            counts = (str(tally[verdict]) for verdict in ("pass", "warn", "fail", "error"))
            yield (f"{len(names)} {kind}", *counts)


def verdict_on(name: str | None) -> str:
    """None is the transformer step without a slip."""
    import jaxcomm
    from tools.benchmark.samples.healthy import HEALTHY
    from tools.benchmark.samples.slips import transformer_step

    sample = HEALTHY[name]() if name and name in HEALTHY else transformer_step(name)
    options = {"mesh": sample.mesh, "in_shardings": sample.in_shardings, **sample.kwargs}
    try:
        report = jaxcomm.verify(sample.fn, *sample.args, **options)
    except Exception as error:
        print(name, repr(error), file=sys.stderr, flush=True)
        return "error"
    said = (*(found.summary for found in report.findings), *report.not_tested[1:])
    print(f"{name}: {report.verdict}, {report.seconds:.0f} s", *said, sep="\n  ", file=sys.stderr)
    return report.verdict
