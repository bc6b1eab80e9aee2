"""The manual's script for Slurm, with the paths at its top set as a user would set them."""

import re
import sys

from tests.command import ROOT

MANUAL = (ROOT / "docs" / "clusters.md").read_text()


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def venv(folder, options="", first=""):
    """Its jaxcomm is this checkout's, with further options. Both programs do `first` first."""
    python = f"export PYTHONPATH={ROOT}\n{first}\nexec {sys.executable}"
    program(folder / "venv/bin/python", f'{python} "$@"')
    program(folder / "venv/bin/jaxcomm", f'{python} -m jaxcomm "$@" {options}')
    return folder / "venv"


def install(folder, **paths):
    """scontrol and logger, unless they are given, only note their arguments in the file `calls`."""
    for name in ("scontrol", "logger"):
        paths.setdefault(name, program(folder / name, f'echo {name} "$@" >>{folder}/calls'))
    (folder / "calls").write_text("")
    (text,) = (each for each in re.findall(r"```sh\n(.*?)```", MANUAL, re.S) if "DRAIN" in each)
    for name, path in paths.items():
        text, changed = re.subn(rf"^{name}=/.*", f"{name}={path}", text, flags=re.M)
        assert changed == 1, name
    (folder / "jaxcomm.sh").write_text(text)
    (folder / "jaxcomm.sh").chmod(0o755)
    return folder / "jaxcomm.sh"


def slurm_conf(script):
    (text,) = re.findall(r"```ini\n(.*?)```", MANUAL, re.S)
    return text.replace("/etc/slurm/jaxcomm.sh", str(script))
