"""A report in one line, for a scheduler's drain reason."""

from jaxcomm.core.report import Report
from jaxcomm.core.text import clip, name_parts, printable, some

WIDTH = 80


def render(report: Report) -> str:
    words = report.summary
    found = next((each for each in report.findings if each.severity != "info"), None)
    if found and report.verdict != "pass":
        parts = name_parts([*((device,) for device in found.devices), *found.links])
        culprit = some(found.nodes, 2) or parts
        cure = found.cure.env if found.cure and found.cure.verified else {}
        remedy = "".join(f"; cure: {name}={value}" for name, value in cure.items())
        words = (
            f"{found.cause} on {culprit}{remedy}" if culprit else f"{found.cause}: {found.summary}"
        )
    elif report.machine.platform.virtual:
        words = f"no GPU tested; {words}"
    line = printable(f"jaxcomm {report.verdict.upper()}: {words}").replace("\t", " ")
    return clip(line.encode("ascii", "backslashreplace").decode(), WIDTH) + "\n"
