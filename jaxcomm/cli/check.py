"""jaxcomm check."""

import argparse
import dataclasses
import json
import re
from typing import Any

from jaxcomm.cli import output
from jaxcomm.core import catalog, faults
from jaxcomm.core.options import Options
from jaxcomm.core.report import FORMAT

SUMMARY = "check that sharded training and transfers are right on every local device"

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"([0-9]+(?:\.[0-9]+)?)([smhd])")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--level",
        choices=("quick", "full"),
        help="full adds half precision, large messages and all pairs of devices (default: quick)",
    )
    add("--list", action="store_true", help="list the chosen checks and run nothing")
    add(
        "--soak",
        type=duration,
        metavar="DURATION",
        help="repeat the checks with fresh seeds for this long, such as 90s or 2h",
    )
    add(
        "--cache",
        metavar="DIR",
        help="keep compiled programs in this private folder, for later runs of the same software",
    )
    add_run_options(parser)
    add_cluster_options(parser)
    output.add_limits(parser)
    output.add_options(parser, baseline=True)


def add_run_options(parser: argparse.ArgumentParser, platform: str = "auto") -> None:
    """Adds the options of every command that runs checks."""
    add = parser.add_argument
    add("--only", action="append", metavar="GLOB", help="run only these checks; may repeat")
    add("--skip", action="append", metavar="GLOB", help="leave these checks out; may repeat")
    add_device_options(parser, platform)
    add("--expect-gpus", type=int, metavar="N", help="fail if JAX sees fewer than N GPUs")
    add("--seed", type=int, metavar="N", help="seed of all test data (default: 0)")
    output.add_short_form(add, "--allow-mixed", "mixed-gpu-models")
    add(
        "--no-diagnose",
        dest="diagnose",
        action="store_false",
        help="after a failure, do not search for the device or link at fault, or for a cure",
    )
    add(
        "--logs",
        metavar="DIR",
        help="save each worker's output, Python stack and steps in this folder",
    )
    add(
        "--inject",
        action="append",
        metavar="FAULT",
        help="plant a fault, such as bitflip,device=3 or hang,link=1-2; may repeat. Add ,rate=0.03 "
        "for one that comes and goes, ,min-size=1M for one that needs large arrays, or "
        ",unless=VAR=VALUE for one that is absent while a variable has that value. "
        f"Kinds: {', '.join(faults.KINDS)}",
    )


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("clusters").add_argument
    add(
        "--launcher",
        choices=("local", "ray", "slurm", "mpi", "env"),
        help="check several nodes, started by this launcher; with env, you run this same command "
        "on each (default: only this node)",
    )
    add(
        "--hosts",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="the nodes to check (default: all of the allocation or the Ray cluster)",
    )
    add("--interface", metavar="NAME", help="the network between the nodes, such as eth0")
    add(
        "--ray-address",
        metavar="HOST:PORT",
        help="the head of the Ray cluster (default: the cluster that this node is in)",
    )
    add(
        "--launcher-arg",
        dest="launcher_args",
        action="append",
        metavar="WORD",
        help="passed to srun or mpirun, as in --launcher-arg=--export=ALL; may repeat",
    )
    add("--coordinator", metavar="HOST[:PORT]", help="for env: the node of rank 0")
    add("--nodes", type=int, metavar="N", help="for env: the number of nodes")
    add("--node-rank", type=int, metavar="N", help="for env: this node's rank, from 0")


def add_device_options(parser: argparse.ArgumentParser, default: str = "auto") -> None:
    add = parser.add_argument
    meaning = f"the devices to use; auto takes GPUs if there are any (default: {default})"
    add("--platform", choices=("auto", "cpu", "gpu"), default=default, help=meaning)
    add("--devices", type=int, metavar="N", help="number of virtual CPU devices (default: 8)")


def run(arguments: argparse.Namespace) -> int:
    options = options_from(arguments)
    selected = catalog.select(
        options.level, options.only, options.skip, catalog.offered_by(options.launcher)
    )
    return list_or_execute(arguments, options, selected)


def list_or_execute(
    arguments: argparse.Namespace, options: Options, checks: list[catalog.Check]
) -> int:
    destination = output.Output(arguments)
    if not getattr(arguments, "list", False):
        from jaxcomm.api import run_checks  # too slow to import for --help

        return destination.produce(options, lambda watcher: run_checks(options, checks, watcher))
    width = max(len(check.id) for check in checks)
    for check in checks:
        on_gpus_only = check.level == "quick on GPUs" and options.level == "quick"
        proves = check.proves + "; on GPUs only at this level" * on_gpus_only
        destination.terminal.show([[(f"{check.id:<{width}}  ", "bold"), (proves, "")]])
    listed = [{"id": check.id, "proves": check.proves} for check in checks]
    destination.save(json.dumps({"format": FORMAT, "checks": listed}, indent=2) + "\n")
    destination.require_shown()
    return 0


def options_from(arguments: argparse.Namespace, **given: Any) -> Options:
    given = {f.name: getattr(arguments, f.name, None) for f in dataclasses.fields(Options)} | given
    given["inject"] = [faults.parse_fault(spec) for spec in given["inject"] or ()]
    given = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
    return Options(**{name: value for name, value in given.items() if value is not None})


def duration(text: str) -> float:
    if not re.fullmatch(f"(?:{_SPAN.pattern})+|[0-9]+(?:\\.[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration, such as 90s, 10m or 1h30m")
    spans = _SPAN.findall(text) or [(text, "s")]
    return sum(float(amount) * _SECONDS[unit] for amount, unit in spans)
