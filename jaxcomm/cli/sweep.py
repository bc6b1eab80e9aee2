"""jaxcomm sweep."""

import argparse
import functools
import itertools
from pathlib import Path

from jaxcomm.cli import check, output, user_command
from jaxcomm.core.errors import UsageError

SUMMARY = "search the installed compiler for sharding bugs, with generated programs"

CASES = 500
_MOST_CASES = 100_000


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--cases",
        type=int,
        default=CASES,
        metavar="N",
        help=f"generate N short programs and N chains (default: {CASES})",
    )
    add("--seed", type=int, metavar="N", help="seed of the generated programs (default: 0)")
    add("--save", metavar="DIR", help="write a case file there for each bug")
    add(
        "--no-regressions",
        action="store_true",
        help="do not run the programs that show known bugs of JAX",
    )
    check.add_device_options(parser)
    output.add_limits(parser)
    output.add_options(parser, baseline=True)


def run(arguments: argparse.Namespace) -> int:
    from jaxcomm.sweep.run import Sweep, run_sweep

    options = check.options_from(arguments)
    require_size(arguments.cases, int(arguments.no_regressions))
    destination = output.Output(arguments)
    folder = None if arguments.save is None else user_command.folder_for_cases(arguments.save)
    save = functools.partial(save_case, folder) if folder else None
    sweep = Sweep(arguments.cases, not arguments.no_regressions, save)
    return destination.produce(options, lambda watcher: run_sweep(sweep, options, watcher))


def require_size(cases: int, least: int) -> None:
    if not least <= cases <= _MOST_CASES:
        raise UsageError(f"--cases must be from {least} to {_MOST_CASES}, not {cases}")


def save_case(folder: Path, name: str, text: str) -> str:
    """Saves a case without replacing another. Its prefix stops it shadowing, say, `random`."""
    for number in itertools.count(1):
        path = folder / f"case_{name}{f'_{number}' * (number > 1)}.py"
        try:
            with open(path, "x", encoding="utf-8") as file:
                file.write(text)
            break
        except FileExistsError:
            if path.is_file() and path.read_bytes() == text.encode():
                break
    return str(path)
