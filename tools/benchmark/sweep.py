"""The pace of a sweep, shrinking included, and whether each saved case shows its bug alone."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

_CASES = 2000
_LIMIT_SECONDS = 3600


def measure() -> Iterator[Sequence[str]]:
    with tempfile.TemporaryDirectory() as folder:
        options = f"--platform cpu --cases {_CASES} --no-regressions --json - --save".split()
        done = _python("-m", "jaxcomm", "sweep", *options, folder)
        report = json.loads(done.stdout)
        yield (
            f"JAX {report['versions']['jax']}",
            "Cause",
            "Confirmed by its file alone",
            "Workaround",
        )
        for found in report["findings"]:
            saved = next(Path(x[9:]) for x in found["evidence"] if x.startswith("saved as "))
            alone = _python(str(saved))
            shown = alone.returncode < 0 or "Arrays are not equal" in alone.stderr
            yield (found["summary"], f"`{found['cause']}`", "yes" if shown else "no", _cure(saved))
    refused = sum(result["status"] == "skip" for result in report["results"])
    pace = f"{_CASES / report['seconds']:.1f} cases a second"
    yield (f"{_CASES:,} cases, of which JAX refused {refused}", pace, "", "")


def _cure(case: Path) -> str:
    done = _python("-m", "jaxcomm", "verify", str(case), "--platform=cpu", "--json=-")
    for found in json.loads(done.stdout)["findings"]:
        if found["cure"] and found["operation"]:
            how = found["cure"]["env"].get("XLA_FLAGS") or found["cure"]["change"].partition(" ")[0]
            return f"`{found['operation']['name']}`: {how}"
    return "none"


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=_LIMIT_SECONDS)
