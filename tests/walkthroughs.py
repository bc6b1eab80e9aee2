"""Runs the commands of a walk-through in the manual, and holds their output against the page."""

import re
import shutil
import sys

from tests.command import ROOT

_PAGE = (ROOT / "docs" / "walkthroughs.md").read_text()
_PROGRAM = f'jaxcomm() {{ {sys.executable} -m jaxcomm "$@"; }}'


def follow(title, folder, execute):
    """`execute` takes the words of a command, and returns what it printed."""
    shutil.copytree(ROOT / "docs" / "examples", folder, dirs_exist_ok=True)
    section = _PAGE.split(f"## {title}\n")[1].split("\n## ")[0]
    steps = re.findall(r"```sh\n(.*?)```\n\n```text\n(.*?)```", section, re.S)
    assert steps
    for commands, shown in steps:
        start = f"cd {folder}; PATH={sys.prefix}/bin:$PATH; {_PROGRAM}"
        printed = _without_figures(execute("bash", "-c", f"{start}\n{commands}"))
        for line in _without_figures(shown).replace("[...]", "").splitlines():
            assert line in printed, printed


def _without_figures(text):
    """Times, errors and counts of checks differ from machine to machine."""
    return re.sub(r"\d+\.\d+(e-\d+)?|\d+ (of \d+ )?checks|\d+ skipped|0x\w+", "", text)
