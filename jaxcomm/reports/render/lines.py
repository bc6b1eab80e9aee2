"""A report as lines of styled text."""

import typing
from collections import Counter
from collections.abc import Iterator, Sequence

import jaxcomm
from jaxcomm.core.catalog import family_of, is_generated
from jaxcomm.core.node import Machine
from jaxcomm.core.report import (
    WORST_FIRST,
    ChangeKind,
    Changes,
    Finding,
    NodeSummary,
    NoteTopic,
    Report,
    Result,
)
from jaxcomm.core.text import clip, count, name_devices, printable, some
from jaxcomm.reports.render import costs
from jaxcomm.reports.render.summary import diagnosis

# Pieces of text, each with a style that Rich knows. Text never carries markup.
Line = list[tuple[str, str]]

_STYLES = {
    "pass": "green",
    "warn": "yellow",
    "fail": "bold red",
    "error": "bold magenta",
    "skip": "dim",
    "info": "cyan",
}
_MOST_NAMED = 40
_VERDICTS = {"pass": "PASS", "warn": "WARN", "fail": "FAIL", "error": "NO VERDICT"}
_STYLES_OF_CHANGES = {"newly wrong": "bold red", "vanished": "bold red", "fixed": "green"}
_TOPICS_SHOWN: tuple[NoteTopic, ...] = ("collectives changed", "slower", "bigger")
_NOTES_SHOWN = 4


def plain(text: str) -> Line:
    return [(text, "")]


def as_text(line: Line) -> str:
    return "".join(printable(text) for text, _ in line)


def header(machine: Machine, planted: Sequence[str], nodes: Sequence[str]) -> Iterator[Line]:
    versions = {"jaxcomm": jaxcomm.__version__, **machine.versions}
    yield plain(", ".join(f"{name} {version}" for name, version in versions.items()))
    if nodes:
        yield plain(f"{count(len(nodes), 'node')}: {some(nodes)}")
    virtual, gpus = machine.platform.virtual, machine.node.gpus
    version = machine.node.driver.version
    if virtual:
        untouched = f"; {count(len(gpus), 'GPU')} not in use" if gpus else ", no GPU"
        yield plain(count(len(machine.devices), "virtual CPU device") + untouched)
    models = dict.fromkeys(device.model for device in machine.devices)
    driver = f", driver {version}" if version else ""
    for model in models if not virtual or len(models) > 1 else ():
        positions = [n for n, device in enumerate(machine.devices) if device.model == model]
        yield plain(f"{len(positions)} x {model} ({name_devices(positions)}){driver}")
    for fault in planted:
        yield [(f"planted fault: {fault}", "yellow")]
    yield []


def families(results: Sequence[Result]) -> Iterator[Line]:
    for name in dict.fromkeys(family_of(result.id) for result in results):
        yield family(name, [result for result in results if family_of(result.id) == name])


def family(name: str, results: Sequence[Result]) -> Line:
    tally = Counter(result.status for result in results)
    status = next(status for status in WORST_FIRST if tally[status])
    parts = []
    for shown in (status for status in WORST_FIRST if tally[status]):
        names = some((r.id.partition(".")[2] for r in results if r.status == shown), 8)
        if len(results) > _MOST_NAMED:
            names = f"{tally[shown]:,}"
        parts.append(names if len(tally) == 1 else f"{shown}: {names}")
    if transports := dict.fromkeys(
        str(r.facts["transport"]) for r in results if "transport" in r.facts
    ):
        parts[-1] += f" (over {', '.join(transports)})"
    return [(f"  {status:<5} ", _STYLES[status]), (f"{name:<11}", "bold"), ("; ".join(parts), "")]


def single(result: Result) -> Line:
    why = f"  {result.detail}" if result.status == "skip" else ""
    return [(f"  {result.status:<5} ", _STYLES[result.status]), (result.id, "bold"), (why, "")]


def conclusion(report: Report) -> Iterator[Line]:
    if report.nodes:
        yield []
        yield plain("By themselves:")
        yield from _nodes(report.nodes)
    for found in report.findings:
        yield []
        yield from finding(found)
    if proofs := [f"  {r.id}: {proof(r)}" for r in report.results if "proof" in r.facts]:
        yield []
        yield from map(plain, ("Compared:", *proofs))
    for title, told in (("Compiled:", costs.of_targets(report)), ("Costs:", costs.table(report))):
        if indented := [f"  {line}" for line in told]:
            yield []
            yield from map(plain, (title, *indented))
    if report.not_tested:
        yield []
        yield plain("Not tested:")
        yield from (plain(f"  {text}") for text in report.not_tested)
    yield []
    if report.logs:
        yield plain(f"Logs: {report.logs}")
    planted = ", with planted faults" if report.planted else ""
    # A bisection's summary is that of its finding.
    why = diagnosis(report).removesuffix(f": {report.summary}") if report.exit_code else ""
    why = "" if report.decision else why
    yield [
        (_VERDICTS[report.verdict], f"bold {_STYLES[report.verdict]}"),
        (f": {report.summary}{planted}{why and f'; {why}'} ({report.seconds:.1f} s)", ""),
    ]


def proof(result: Result) -> str:
    """Describes what a passing case proves: its leaves, and the smallest detectable error."""
    facts = result.facts["proof"]
    leaves = "1 leaf" if facts["leaves"] == 1 else f"{facts['leaves']} leaves"
    if facts["identical"] == facts["leaves"]:
        return f"{leaves}, identical"
    again = ", also in float32" if facts["judged again in float32"] else ""
    if others := facts.get("other leaves"):
        return (
            f"{leaves}{again}; {others[0]} would have shown a relative error of {others[1]:.2g}, "
            f"and the noisiest, {facts['least sensitive leaf']}, {facts['smallest error seen']:.2g}"
        )
    return (
        f"{leaves}{again}; the noisiest, {facts['least sensitive leaf']}, "
        f"would have shown a relative error of {facts['smallest error seen']:.2g}"
    )


def _nodes(nodes: Sequence[NodeSummary]) -> Iterator[Line]:
    for verdict in (each for each in WORST_FIRST if each != "skip"):
        if names := [node.name for node in nodes if node.verdict == verdict]:
            label = f"{count(len(names), 'node'):<11}"
            yield [(f"  {verdict:<5} ", _STYLES[verdict]), (label, "bold"), (some(names, 12), "")]


def finding(found: Finding) -> Iterator[Line]:
    summary = f"allowed: {found.summary}" if found.allowed else found.summary
    yield [(f"[{found.cause}] ", _STYLES[found.severity]), (summary, "bold")]
    yield from (plain(f"  {line}") for line in found.evidence)
    if len(found.checks) > 1 and not found.place:
        yield [("  Checks: ", "bold"), (some(found.checks), "")]
    if found.consequence_of:
        return
    first, *rest = found.advice.split("\n")
    yield [("  What to do: ", "bold"), (first, "")]
    yield from (plain(f"    {line}") for line in rest)
    if found.allow_with:
        yield [("  If this is meant: ", "bold"), (found.allow_with, "")]
    if found.rerun:
        yield [("  Confirm with: " if found.place else "  Rerun: ", "bold"), (found.rerun, "")]


def changes(compared: Changes) -> Iterator[Line]:
    yield []
    yield [("What differs:", "bold"), ("" if compared.settings else " no version or setting", "")]
    for name, before, after in compared.settings:
        yield plain(f"  {name}: {clip(before or '(none)')} -> {clip(after or '(none)')}")
    yield [("What changed:", "bold")]
    generated = [change for change in compared.results if is_generated(change.id)]
    own = [change for change in compared.results if not is_generated(change.id)]
    for group, words in ((own, ""), (generated, " among generated programs" * bool(own))):
        for kind in typing.get_args(ChangeKind):
            if ids := [change.id for change in group if change.kind == kind]:
                names = "" if kind == "identical" else f": {some(ids, 4)}"
                style = "" if words else _STYLES_OF_CHANGES.get(kind, "")
                yield [(f"  {len(ids):>5} {kind}{words}", style), (names, "")]
    for topic in _TOPICS_SHOWN:
        notes = [(c.id, n) for c in compared.results for n in c.notes_on(topic)]
        if notes:
            yield plain(f"  {len(dict(notes)):>5} {topic}")
            for id_, note in notes[:_NOTES_SHOWN]:
                yield plain(f"          {id_}: {note.partition(': ')[2]}")
