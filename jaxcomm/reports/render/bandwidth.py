"""Measurements in the columns of nccl-tests, and as a matrix of pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from jaxcomm.core.events import Measurement
from jaxcomm.core.report import Report
from jaxcomm.core.text import name_devices
from jaxcomm.reports.render.lines import Line, plain

_ROW = "{:>12} {:>12} {:>8} {:>6} {:>5} {:>10} {:>8} {:>8} {:>7}"
_REDUCING = ("all-reduce", "reduce-scatter")
_COUNTED_BY_BLOCK = ("all-gather", "reduce-scatter", "all-to-all")
# Beyond this many devices, three matrices do not fit beside each other.
_MOST_SIDE_BY_SIDE = 8


def tables(report: Report) -> Iterator[Line]:
    if report.measurements and report.machine.platform.virtual:
        yield []
        yield [("These figures are of virtual CPU devices, and say nothing of any GPU.", "yellow")]
    groups: dict[tuple[str, str, tuple[int, ...]], list[Measurement]] = {}
    for each in report.measurements:
        if each.operation != "send":
            groups.setdefault((each.operation, each.path, each.devices), []).append(each)
    for (operation, path, devices), rows in groups.items():
        yield []
        yield [(f"# {operation} over {path}, on {name_devices(devices)}", "bold")]
        yield from map(plain, _collective(rows))
    if sends := [each for each in report.measurements if each.operation == "send"]:
        sizes = " or ".join(str(size) for size in sorted({each.size for each in sends}))
        end = "node" if report.nodes else "device"
        yield []
        yield [(f"# GB/s from each row's {end} to each column's, at {sizes} B", "bold")]
        yield from map(plain, _matrices(between_ends(report), len(report.nodes or report.devices)))
        yield from (plain(f"# {n}: {node.name}") for n, node in enumerate(report.nodes))


def between_ends(report: Report) -> list[Measurement]:
    """Returns the sends. In a cluster their ends are nodes, and the slowest device pair counts."""
    sends = [each for each in report.measurements if each.operation == "send"]
    node_of = {device: n for n, node in enumerate(report.nodes) for device in node.devices}
    slowest = {}
    for each in sorted(sends, key=lambda each: (bool(each.wrong), -each.algbw)):
        ends = tuple(node_of.get(device, device) for device in each.devices)
        slowest[each.path, ends] = replace(each, devices=ends)
    return list(slowest.values()) if report.nodes else sends


def _collective(rows: Sequence[Measurement]) -> Iterator[str]:
    names = ("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong")
    units = ("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "")
    yield from ("#" + _ROW.format(*cells)[1:].rstrip() for cells in (names, units))
    for row in rows:
        count = row.size // 4 // (len(row.devices) if row.operation in _COUNTED_BY_BLOCK else 1)
        data = ("float", "sum") if row.operation in _REDUCING else ("uint32", "none")
        root = 0 if row.operation == "broadcast" else -1
        figures = (f"{figure:.2f}" for figure in (row.seconds * 1e6, row.algbw, row.busbw))
        yield _ROW.format(row.size, count, *data, root, *figures, row.wrong)


def _matrices(sends: Sequence[Measurement], devices: int) -> Iterator[str]:
    paths = sorted({each.path for each in sends}, key=lambda p: (p != "device_put", p != "XLA"))
    blocks = [list(_matrix(path, sends, devices)) for path in paths]
    if devices > _MOST_SIDE_BY_SIDE:
        yield from (line.rstrip() for block in blocks for line in block)
    else:
        yield from ("  ".join(lines).rstrip() for lines in zip(*blocks, strict=True))


def _matrix(path: str, sends: Sequence[Measurement], devices: int) -> Iterator[str]:
    cells = {each.devices: _figure(each) for each in sends if each.path == path}
    yield f"   {path}".ljust(3 + 6 * devices)
    yield "   " + "".join(f"{column:>6}" for column in range(devices))
    for row in range(devices):
        shown = ("." if row == n else cells.get((row, n), "N/A") for n in range(devices))
        yield f"{row:>3}" + "".join(f"{cell:>6}" for cell in shown)


def _figure(each: Measurement) -> str:
    decimals = 2 if each.algbw < 10 else 1 if each.algbw < 100 else 0
    return "wrong" if each.wrong else f"{each.algbw:.{decimals}f}"
