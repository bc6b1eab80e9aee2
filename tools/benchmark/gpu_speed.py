"""What the quick level asks of 8 emulated GPUs. It needs `make softgpu`."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tools.benchmark.costs import cost_of, on_emulated

_REQUEST, _HIT = "/jax/core/compile/backend_compile_duration", "/jax/compilation_cache/cache_hits"
_LISTENER = """
import sys
if "engine.worker.fork_server" in sys.orig_argv:
    from jax import monitoring
    def note(event, *_, **__):
        with open({path!r}, "a") as file:
            print(event, file=file)
    monitoring.register_event_listener(note)
    monitoring.register_event_duration_secs_listener(note)
"""


def measure() -> Iterator[Sequence[str]]:
    yield ("Run", "CUDA contexts", "Compilations", "Copied to and from the host")
    with tempfile.TemporaryDirectory() as cache:
        yield ("Without a cache, or with an empty one", *_counts("--cache", cache))
        yield ("With a warm `--cache`", *_counts("--cache", cache))


def _counts(*options: str) -> tuple[str, str, str]:
    with tempfile.TemporaryDirectory() as folder:
        events = Path(folder, "events")
        Path(folder, "sitecustomize.py").write_text(_LISTENER.format(path=str(events)))
        settings = ["env", "SOFTGPU_COUNT_COPIES=1", f"PYTHONPATH={folder}"]
        # The emulator's file of flags would have another name in each run.
        settings.append("XLA_FLAGS=--xla_gpu_autotune_level=0")
        cost_of([*settings, *on_emulated(8, "--keep", folder), "-m", "jaxcomm", "check", *options])
        journal, seen = Path(folder, "journal").read_text(), Counter(events.read_text().split())
    copied = sum(map(int, re.findall(r" host-copy (\d+)", journal)))
    contexts = journal.count(" context card ")
    return str(contexts), str(seen[_REQUEST] - seen[_HIT]), f"{copied / 2**30:.1f} GiB"
