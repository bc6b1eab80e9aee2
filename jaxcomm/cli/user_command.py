"""The user's case files or command, and the environments in which gate and bisect run them."""

import argparse
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcomm.cli import output
from jaxcomm.core.errors import UsageError
from jaxcomm.core.options import Options
from jaxcomm.core.targets import model_named

if TYPE_CHECKING:
    from jaxcomm.verification.command.run import CommandOptions
    from jaxcomm.verification.workload import Workload

TAKERS = ("verify", "gate", "bisect")
_COMPARED_STEPS = 20  # unless --steps says otherwise


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns jaxcomm's arguments, up to the program after `--`, and the user's whole command."""
    if not words or words[0] not in TAKERS or "--" not in words[:-1]:
        return list(words), []
    start = words.index("--") + 1
    return list(words[: start + 1]), list(words[start:])


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="end a command after N calls of its train step")
    add(
        "--target",
        metavar="MODEL",
        help="also compile each program for this GPU, such as H100, without having one",
    )
    output.add_short_form(add, "--mesh-dependent", "mesh-dependent")


def options_from(
    arguments: argparse.Namespace, cases: Sequence[str], save: str | None = None
) -> "CommandOptions":
    from jaxcomm.verification.command.run import CommandOptions

    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError(f"--steps must be 1 or more, not {arguments.steps}")
    if arguments.user_command and cases[1:]:
        raise UsageError("give either case files or a command after --")
    if not arguments.user_command and arguments.steps:
        raise UsageError("--steps needs a command after --")
    folder = None if save is None else folder_for_cases(save)
    return CommandOptions(arguments.steps, folder)


def with_target(options: Options, arguments: argparse.Namespace) -> Options:
    """With a target, programs run on virtual devices unless the user asks for GPUs."""
    if arguments.target is None:
        return options
    options = replace(options, target=model_named(arguments.target))
    return replace(options, platform="cpu") if options.platform == "auto" else options


def for_two_releases(options: Options, arguments: argparse.Namespace) -> Options:
    """Returns the options of gate and bisect, which compare values and costs."""
    steps = arguments.steps or _COMPARED_STEPS
    return replace(with_target(options, arguments), measures=True, kept_steps=steps)


def inputs(arguments: argparse.Namespace, cases: Sequence[str]) -> list[str]:
    """Returns the input files, which no output may replace."""
    parts = (part for word in arguments.user_command for part in {word, *re.split(r"[=,\s]", word)})
    return list(filter(os.path.isfile, parts)) or list(cases)


def folder_for_cases(path: str) -> Path:
    try:
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"cannot save cases in {path!r}: {error.strerror}") from None
    return Path(path)


def add_environment_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--with",
        dest="packages",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="install this too, such as flax, 'jax[cuda12]' or requirements.txt; may repeat",
    )
    add(
        "--python",
        metavar="PATH",
        help="the Python to build on (default: this one, or another if a release needs it)",
    )
    add_options(parser)


def workload_from(
    arguments: argparse.Namespace, cases: Sequence[str], save: str | None = None
) -> "Workload":
    from jaxcomm.verification.runner import case_ids
    from jaxcomm.verification.workload import Workload

    command = arguments.user_command
    paths = {} if command else case_ids(cases)
    return Workload(paths, command, options_from(arguments, cases, save))


def base_python(arguments: argparse.Namespace) -> str | None:
    python = arguments.python and shutil.which(arguments.python)
    if arguments.python and not python:
        raise UsageError(f"--python {arguments.python!r} is not a program")
    return os.path.abspath(python) if python else None


def packages(arguments: argparse.Namespace) -> list[str]:
    """Returns the --with values. A missing requirements file must not be taken for a package."""
    for wanted in arguments.packages:
        if wanted.endswith((".txt", ".in")) and not os.path.isfile(wanted):
            raise UsageError(f"--with {wanted!r} does not exist")
    return list(arguments.packages)
