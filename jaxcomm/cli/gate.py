"""jaxcomm gate."""

import argparse
import functools
import os
from dataclasses import replace

from jaxcomm.cli import check, files, output, sweep, user_command
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Report

SUMMARY = "run your script before and after an upgrade of JAX, and say whether to take it"

_SIDE = "a Python interpreter, a requirements file, or a requirement such as jax==0.10.2"
_LIKE_THE_USERS = 24  # generated programs


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="*",
        default=[],
        metavar="CASE.py",
        help="case files, or -- and a command, as for verify",
    )
    add("--old", required=True, metavar="A", help=f"what you use now: {_SIDE}")
    add("--new", required=True, metavar="B", help="what you want to use, likewise")
    add(
        "--cases",
        type=int,
        metavar="N",
        help="sweep N programs of every kind; 0 leaves the sweep out (default: a few that are "
        f"like yours, or {sweep.CASES} if you give none)",
    )
    add("--seed", type=int, metavar="N", help="seed of the sweep (default: 0)")
    add("--save", metavar="DIR", help="keep each side's reports there, and failing programs")
    user_command.add_environment_options(parser)
    check.add_device_options(parser)
    output.add_limits(parser)
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from jaxcomm.gate.run import Gate, Gatekeeper
    from jaxcomm.gate.sides import side_of
    from jaxcomm.sweep.run import Sweep

    options, packages = check.options_from(arguments), user_command.packages(arguments)
    options = user_command.for_two_releases(options, arguments)
    has_code, size = bool(arguments.files), arguments.cases
    if not has_code and options.target:
        raise UsageError("--target needs a case file, or -- and a command")
    size = size if size is not None else _LIKE_THE_USERS if has_code else sweep.CASES
    sweep.require_size(size, int(not has_code))
    sides = side_of("old", arguments.old), side_of("new", arguments.new)
    wanted = " ".join([*packages, *(side.given for side in sides)])
    if options.platform == "auto" and any(s.is_one_requirement for s in sides):
        options = options if "cuda" in wanted else replace(options, platform="cpu")
    named = [*user_command.inputs(arguments, arguments.files), arguments.old, arguments.new]
    destination = output.Output(arguments, [x for x in (*named, *packages) if os.path.isfile(x)])
    if arguments.save == "":
        raise UsageError("--save needs a folder")
    cases = arguments.save and os.path.join(arguments.save, "cases")
    tried = user_command.workload_from(arguments, arguments.files, cases)
    save = functools.partial(sweep.save_case, tried.asked.save) if tried.asked.save else None
    gate = Gate(
        *sides,
        tried if has_code else None,
        Sweep(size, True, save) if size else None,
        has_code and arguments.cases is None,
        packages,
        user_command.base_python(arguments),
        functools.partial(_keep, arguments.save),
        [*arguments.words, *arguments.user_command[1:]],
    )
    return destination.produce(options, lambda watcher: Gatekeeper(gate, options, watcher).run())


def _keep(folder: str | None, name: str, report: Report) -> None:
    if folder:
        path = os.path.join(folder, f"{name}.json")
        files.require_replaceable(path, "json")
        try:
            files.save(path, report.to_json())
        except OSError as error:
            raise files.unwritable(path, error.strerror) from None
