"""A report as a textfile for Prometheus's node exporter."""

import contextlib
import datetime
import typing
from collections import Counter
from collections.abc import Iterable, Iterator

from jaxcomm.core.report import Report, Status, Verdict
from jaxcomm.core.text import printable

Sample = tuple[dict[str, object], float]

# Beyond this many, as in a sweep, results are only counted.
_MOST_RESULTS = 200


def render(report: Report) -> str:
    lines = []
    for name, meaning, samples in _metrics(report):
        # A series that appears twice would make the exporter drop the whole file.
        series = {
            _labels({"command": report.command, **labels}): value for labels, value in samples
        }
        if series:
            lines += [f"# HELP jaxcomm_{name} {meaning}", f"# TYPE jaxcomm_{name} gauge"]
            lines += [f"jaxcomm_{name}{{{labels}}} {value!r}" for labels, value in series.items()]
    return "\n".join(lines) + "\n"


def _metrics(report: Report) -> Iterator[tuple[str, str, Iterable[Sample]]]:
    yield "ok", "1 if nothing failed and there is a verdict.", [({}, int(not report.exit_code))]
    verdicts = typing.get_args(Verdict)
    yield (
        "verdict",
        "1 for the verdict.",
        (({"verdict": v}, int(v == report.verdict)) for v in verdicts),
    )
    yield "duration_seconds", "How long the run took.", [({}, report.seconds)]
    with contextlib.suppress(ValueError):
        started = datetime.datetime.fromisoformat(report.started).timestamp()
        yield "last_run_timestamp_seconds", "When the run started.", [({}, started)]
    about = {"platform": report.platform or "none", "jax": report.versions.get("jax", "")}
    yield "devices", "The devices that were tested.", [(dict(about), len(report.devices))]
    tally = Counter(result.status for result in report.results)
    yield (
        "results",
        "Results by status.",
        (({"status": s}, tally[s]) for s in typing.get_args(Status)),
    )
    named = report.results if len(report.results) <= _MOST_RESULTS else ()
    yield (
        "check_status",
        "1 for a check's status.",
        (({"check": r.id, "status": r.status}, 1) for r in named),
    )
    yield "finding", "1 for each cause and culprit.", _findings(report)
    yield (
        "node_ok",
        "1 if the node passed by itself.",
        (({"node": node.name}, int(node.verdict in ("pass", "warn"))) for node in report.nodes),
    )
    yield (
        "bus_bandwidth_bytes_per_second",
        "As in nccl-tests, at the largest size.",
        (
            (
                {"operation": m.operation, "path": m.path, "devices": _joined(m.devices)},
                m.busbw * 1e9,
            )
            for m in sorted(report.measurements, key=lambda each: each.size)
        ),
    )


def _findings(report: Report) -> Iterator[Sample]:
    for found in report.findings:
        culprits = {
            "devices": _joined(found.devices),
            "links": _joined(f"{a}-{b}" for a, b in found.links),
            "nodes": _joined(found.nodes[:8]),
        }
        severity = "allowed" if found.allowed else found.severity
        yield {"cause": found.cause, "severity": severity, **culprits}, 1


def _joined(items: Iterable[object]) -> str:
    return ",".join(map(str, items))


def _labels(labels: dict[str, object]) -> str:
    def escaped(value: object) -> str:
        return printable(str(value)).replace("\\", "\\\\").replace('"', '\\"')

    return ",".join(f'{name}="{escaped(value)}"' for name, value in labels.items())
