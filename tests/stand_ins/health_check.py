"""The manual's script for Slurm, with the paths at its top set as a user would set them."""

import re
import subprocess
import sys

from tests.command import LIMIT, ROOT

MANUAL = (ROOT / "docs" / "clusters.md").read_text()
DRAIN = "scontrol update NodeName=gpu7 State=DRAIN Reason="


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def venv(folder, options="", first="", launcher=""):
    """Its jaxcomm is this checkout's, with further options. Both programs do `first` first."""
    python = f"export PYTHONPATH={ROOT}\n{first}\nexec {launcher} {sys.executable}"
    program(folder / "venv/bin/python", f'{python} "$@"')
    program(folder / "venv/bin/jaxcomm", f'{python} -m jaxcomm "$@" {options}')
    return folder / "venv"


def install(folder, **paths):
    """scontrol and logger, unless they are given, only note their arguments in the file `calls`."""
    for name in ("scontrol", "logger"):
        paths.setdefault(name, program(folder / name, f'echo {name} "$@" >>{folder}/calls'))
    paths.setdefault("cache", folder / "cache")
    (folder / "calls").write_text("")
    (text,) = (each for each in re.findall(r"```sh\n(.*?)```", MANUAL, re.S) if "DRAIN" in each)
    for name, path in paths.items():
        text, changed = re.subn(rf"^{name}=/.*", f"{name}={path}", text, flags=re.M)
        assert changed == 1, name
    (folder / "jaxcomm.sh").write_text(text)
    (folder / "jaxcomm.sh").chmod(0o755)
    return folder / "jaxcomm.sh"


def start(script, **settings):
    """In the environment that slurmd gives it."""
    env = {"SLURMD_NODENAME": "gpu7", **settings}
    return subprocess.Popen([script], env=env, cwd="/")


def finish(process):
    """Its status, and what it asked of scontrol and logger."""
    try:
        return process.wait(LIMIT), process.args[0].with_name("calls").read_text()
    finally:
        process.kill()


def slurm_conf(script):
    (text,) = re.findall(r"```ini\n(.*?)```", MANUAL, re.S)
    return text.replace("/etc/slurm/jaxcomm.sh", str(script))
