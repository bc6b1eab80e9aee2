"""jaxcomm report."""

import argparse
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from jaxcomm.cli import files, output
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import Report
from jaxcomm.core.text import some
from jaxcomm.reports.render import lines
from jaxcomm.reports.render.terminal import Terminal

SUMMARY = "render a saved report again, or merge the reports of many nodes"

_MERGEABLE = ("check", "inventory", "bandwidth", "verify", "sweep")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT.json", help="saved with --json")
    parser.add_argument("--strict", action="store_true", help="exit 1 on warnings too")
    output.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from jaxcomm.reports.saved import read_report

    destination = output.Output(arguments, inputs=arguments.reports)
    saved = {path: read_report(path) for path in arguments.reports}
    if len(saved) > 1 and _holds_another_node(arguments.json, saved.values()):
        raise files.mistaken_input(arguments.json, "json")
    reports = {path: _no_better_than_its_results(report) for path, report in saved.items()}
    report = _merged(reports) if len(reports) > 1 else reports[arguments.reports[0]]
    if arguments.strict and report.verdict == "warn":
        summary = f"{report.summary}; --strict forbids warnings"
        report = replace(report, verdict="fail", summary=summary, strict=True)
    terminal = Terminal(destination.stream)
    header = lines.header(report.machine, report.planted, [node.name for node in report.nodes])
    terminal.show([*header, *lines.families(report.results)])
    return destination.conclude(report, terminal)


def _holds_another_node(path: str | None, inputs: Iterable[Report]) -> bool:
    """As in `--json *.json`, which would lose the first node's report and its verdict."""
    from jaxcomm.reports.saved import read_report

    try:
        old = read_report(path) if path and path != "-" and os.path.isfile(path) else None
    except UsageError:
        return False
    return old is not None and not old.nodes and old not in inputs


def _no_better_than_its_results(report: Report) -> Report:
    """Only a baseline can excuse a failed result."""
    failed = [result.id for result in report.results if result.status == "fail"]
    if failed and not report.exit_code and not report.changes:
        return replace(report, verdict="fail", summary=f"{some(failed)} failed")
    return report


def _merged(by_path: dict[str, Report]) -> Report:
    from jaxcomm.reports.merge import merge_saved

    command = next(iter(by_path.values())).command
    for path, report in by_path.items():
        if report.command != command or command not in _MERGEABLE:
            kinds = f"reports of one command, among {', '.join(_MERGEABLE)}"
            raise UsageError(f"{path!r} is a report of {report.command}; only {kinds}, merge")
    hosts = Counter(report.hostname for report in by_path.values())
    names = Counter(map(os.path.basename, by_path))

    def name(path: str, report: Report) -> str:
        file = os.path.basename(path) if names[os.path.basename(path)] == 1 else path
        if report.nodes:
            return f"the cluster of {file}"
        host = report.hostname
        return host if host and hosts[host] == 1 else f"{host} ({file})".strip()

    return merge_saved({name(path, report): report for path, report in by_path.items()})
