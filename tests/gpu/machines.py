"""Machines with GPUs: emulated ones in an environment that has the emulator, or else real ones."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.command import FULL_SIZE, ROOT, THOROUGH, as_run, environment
from tests.stand_ins.cluster import lacking

_LIMIT = 900
_FEW_CORES = ("--cores", 8)  # known answers are computed once for each multiprocessor
LAUNCHER = (sys.executable, "-S", str(ROOT / "tools/softgpu/run"))
# Under the emulator's launcher, its GPUs are taken for real ones.
_CAN_EMULATE = Path(sys.prefix, "softgpu").exists() and "SOFTGPU_MACHINE" not in os.environ


@dataclass
class Machine:
    emulator: tuple[str, ...] = ()  # its options; none for real GPUs
    env: dict = field(default_factory=dict)
    alarms: str | None = None  # a pattern for those of the emulator that the test expects
    journal: str = ""  # of the last command
    folder: Path | None = None  # in which the emulator's files are kept

    def execute(self, *command, env=None):
        with tempfile.TemporaryDirectory() as temporary:
            folder = self.folder or temporary
            settings = environment(**self.env | (env or {}))
            cores = () if settings.keys() & {*THOROUGH, *FULL_SIZE} else _FEW_CORES
            launcher = [*LAUNCHER, *self.emulator, *cores, "--keep", folder, "--"]
            command = ["timeout", "-k", 10, _LIMIT, *(launcher if self.emulator else ()), *command]
            if self.emulator:
                settings.setdefault("SOFTGPU_BUILD", f"{sys.prefix}/softgpu")
            done = subprocess.run(
                list(map(str, command)), env=settings, capture_output=True, text=True
            )
            self.journal = Path(folder, "journal").read_text() if self.emulator else ""
        alarms = re.findall(r"^softgpu: \d+ x (.*)", done.stderr, re.M)
        assert not [a for a in alarms if not (self.alarms and re.search(self.alarms, a))], (
            done.stderr
        )
        return done

    def python(self, *arguments, env=None):
        return self.execute(sys.executable, *arguments, env=env)

    def jaxcomm(self, *arguments, env=None):
        return _as_run(self.python("-m", "jaxcomm", *arguments, "--json", "-", env=env))

    def check(self, *arguments, env=None):
        return _as_run(
            self.python("-m", "jaxcomm.test_install", *arguments, "--json", "-", env=env)
        )


def _as_run(done):
    assert done.stdout, done.stderr
    return as_run(done.returncode, done.stdout, done.stderr)


def emulated(models, *faults, options=(), alarms=None):
    """For what real machines do not have on demand. tools/softgpu/README.md lists the faults."""
    if not _CAN_EMULATE:
        lacking("emulated GPUs: make test-emulated")
    planted = (f"--fault={fault}" for fault in faults)
    return Machine(("--gpus", models, *planted, *options), alarms=alarms)


def healthy(count, *options):
    """So many GPUs of one model. The options are the emulator's."""
    if _CAN_EMULATE:
        return emulated(",".join(["A100"] * count), options=options)
    uuids = real_uuids()
    if len(uuids) < count:
        pytest.skip(f"needs {count} GPU(s), and nvidia-smi shows {len(uuids)}")
    return Machine(env={"CUDA_VISIBLE_DEVICES": ",".join(uuids[:count])})


def at_most(count):
    """Returns as many as there are, up to that number, and 1 where there are none."""
    return count if _CAN_EMULATE else min(count, len(real_uuids()) or 1)


def real_uuids():
    """Of the cards that the user's mask allows."""
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    uuids = re.findall(r"^GPU .*UUID: (GPU-[\w-]+)", listing.stdout, re.M)
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = mask.split(",") if mask is not None else map(str, range(len(uuids)))
    return [
        u for e in entries for n, u in enumerate(uuids) if e == str(n) or u.startswith(e or "?")
    ]


def only(*globs):
    return [f"--only={glob}" for glob in globs]


def uuids(run):
    return [gpu["uuid"] for gpu in run.report["gpus"]]
