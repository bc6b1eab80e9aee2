"""jaxcomm inventory."""

import argparse
import os

from jaxcomm.cli import check, output
from jaxcomm.core.report import Report
from jaxcomm.reports.render import lines

SUMMARY = "describe and vet the GPUs and the host, without running a JAX program"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from",
        dest="file",
        metavar="FILE",
        help="judge saved or pasted output of nvidia-smi (its table, -q, -q -x, -L, topo -m, "
        "nvlink -s or CSV) or of jax.print_environment_info(), of at most 8 MiB; "
        "- is standard input",
    )
    parser.add_argument("--expect-gpus", type=int, metavar="N", help="fail with fewer than N GPUs")
    output.add_short_form(parser.add_argument, "--allow-mixed", "mixed-gpu-models")
    output.add_limits(parser)
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from jaxcomm.core.conclusion import Invocation
    from jaxcomm.engine.watch import Watcher
    from jaxcomm.node.run import report_of, take_inventory
    from jaxcomm.node.tickets import smi
    from jaxcomm.reports.render import node

    options, destination = check.options_from(arguments), output.Output(arguments, [arguments.file])
    expected = options.expect_gpus

    def described(report: Report) -> Report:
        theirs = [f"{name} {v}" for name, v in report.versions.items() if name != "jaxcomm"]
        shown = [*node.facts(report.machine.node), *lines.families(report.results)]
        destination.terminal.show([lines.plain(", ".join(theirs))] * bool(theirs) + shown)
        return report

    async def survey(watcher: Watcher) -> Report:
        asked = options.invocation("inventory")
        return described(await take_inventory(asked, watcher, os.environ, expected))

    if arguments.file is None:
        return destination.produce(options, survey)
    asked = Invocation("inventory", options.strict, options.allow)
    report = report_of(asked, smi.read_file(arguments.file), expected=expected)
    return destination.conclude(described(report))
