"""What --target costs for a 70B step, and false alarms of speed and memory in gate.

It needs `make softgpu`, whose environment has XLA's GPU compiler. No emulated GPU is used.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

from tools.benchmark.costs import ROOT, cost_of, peak_memory

_GATES = 10
_ALARMS = ("memory-grew", "slower-step", "slower-compile", "worse-than-before")


def measure() -> Iterator[Sequence[str]]:
    yield ("Measure", "Result")
    python = str(max(ROOT.glob(".venv-softgpu/jax-*/bin/python")))
    case = "tools/benchmark/samples/llama_shapes.py"
    command = [python, "-m", "jaxcomm", "verify", case, "--target", "H100"]
    seconds, (memory, _) = cost_of(command).seconds, peak_memory(command)
    yield ("A 70B step for 64 H100s", f"{seconds:.0f} s, {memory / 1e9:.2f} GB")
    for title, spinners in (("idle", 0), ("every core busy", os.cpu_count() or 1)):
        with _busy(spinners):
            alarms = sum(_raises_an_alarm() for _ in range(_GATES))
        yield (f"Gates of a release against itself, {title}", f"{alarms} alarms in {_GATES}")


@contextlib.contextmanager
def _busy(count: int) -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for each in spinners:
            each.kill()
            each.wait()


def _raises_an_alarm() -> bool:
    sides = ["--old", sys.executable, "--new", sys.executable, "--cases", "0", "--platform", "cpu"]
    script = ["python", "-m", "tools.benchmark.workloads.timed_steps"]
    command = [sys.executable, "-m", "jaxcomm", "gate", *sides, "--json", "-", "--", *script]
    report = json.loads(subprocess.run(command, capture_output=True, timeout=3600).stdout)
    if not report["changes"]["costs"]:
        raise RuntimeError(f"nothing was measured: {report['summary']}")
    step = min(report["changes"]["costs"][0]["new"]["step_seconds"])
    print(f"a step of {step} s, in {report['seconds']} s: {report['summary']}", file=sys.stderr)
    return any(found["cause"] in _ALARMS for found in report["findings"])
