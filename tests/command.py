"""Runs the real command, as a user would."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.conftest import USER_ENVIRONMENT

ROOT = Path(__file__).parents[1]
LIMIT = 300
THOROUGH, FULL_SIZE, ALL_CURES = {"THOROUGH": 1}, {"FULL_SIZE": 1}, {"ALL_CURES": 1}
_SHORTCUTS = ROOT / "tests/stand_ins/shortcuts"
_MARK = "JAXCOMM_TEST_RUN"


def environment(**changes):
    settings = {**USER_ENVIRONMENT, **{name: str(value) for name, value in changes.items()}}
    path = [settings.get("PYTHONPATH"), str(ROOT), str(_SHORTCUTS)]
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    return settings


def jaxcomm(*arguments, env=None, **options):
    command = [sys.executable, "-m", "jaxcomm", *map(str, arguments)]
    env = environment(**(env or {}))
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=LIMIT, **options
    )


@dataclass
class Run:
    code: int
    report: dict
    text: str

    @property
    def results(self):
        return {result["id"]: result for result in self.report["results"]}

    @property
    def statuses(self):
        return {result["id"]: result["status"] for result in self.report["results"]}

    @property
    def findings(self):
        return [finding for finding in self.report["findings"] if finding["severity"] != "info"]

    @property
    def blamed(self):
        return [(f["cause"], f["devices"], f["links"]) for f in self.findings]


def as_run(code, stdout, stderr):
    assert "Traceback (most recent call last)" not in stderr, stderr
    report = json.loads(stdout)
    if importlib.util.find_spec("jsonschema"):  # a machine that only runs the GPU tests may lack it
        _schema().validate(report)
    return Run(code, report, stderr)


@functools.cache
def _schema():
    from jsonschema import Draft202012Validator

    return Draft202012Validator(json.loads((ROOT / "docs" / "report.schema.json").read_text()))


def check(*arguments, platform="cpu", env=None, **options):
    done = jaxcomm("check", "--platform", platform, "--json", "-", *arguments, env=env, **options)
    return as_run(done.returncode, done.stdout, done.stderr)


def wait_for(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "timed out"
        time.sleep(0.02)
    return value


class Background:
    """A run in progress. Its processes are known by a mark in their environment."""

    def __init__(self, *arguments, env=None):
        self._mark = uuid.uuid4().hex
        command = ["check", "--platform", "cpu", "--json", "-", *map(str, arguments)]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "jaxcomm", *command],
            env=environment(**(env or {}), **{_MARK: self._mark}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            process.kill()
        self.process.communicate(timeout=LIMIT)

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ", "name", "status"])
            if (process.info["environ"] or {}).get(_MARK) == self._mark
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def finish(self):
        stdout, stderr = self.process.communicate(timeout=LIMIT)
        return as_run(self.process.returncode, stdout, stderr)


def site(folder, source, supervisor=""):
    """An environment in which every worker runs `source` first, and jaxcomm runs `supervisor`."""
    workers, own = (textwrap.indent(textwrap.dedent(x), "    ") for x in (source, supervisor))
    (folder / "sitecustomize.py").write_text(
        (_SHORTCUTS / "sitecustomize.py").read_text()
        + f"if any(word.endswith('boot.py') for word in sys.orig_argv):\n{workers}\n"
        f"    pass\nelif sys.orig_argv[1:3] == ['-m', 'jaxcomm']:\n{own}\n    pass\n"
    )
    return {"PYTHONPATH": str(folder)}


def around_programs(folder, source, supervisor=""):
    """Workers call `around(execute, devices)`, from `source`, to run each compiled program."""
    hook = """
        import jax

        def call(self, *arguments, original=jax.stages.Compiled.__call__):
            mesh = getattr(jax.tree.leaves(self.output_shardings)[0], "mesh", None)
            if mesh is None:  # it cuts or joins tiles
                return original(self, *arguments)
            return around(lambda: original(self, *arguments), [d.id for d in mesh.devices.flat])

        def spoiled(results, device):
            def spoil(array):
                parts = [s.data + 1 if s.device.id == device else s.data
                         for s in array.addressable_shards]
                return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)
            return jax.tree.map(spoil, results)

        jax.stages.Compiled.__call__ = call
    """
    return site(folder, textwrap.dedent(hook) + textwrap.dedent(source), supervisor)


def inventory(*arguments, env=None):
    done = jaxcomm("inventory", "--json", "-", *arguments, env=env)
    return as_run(done.returncode, done.stdout, done.stderr)
