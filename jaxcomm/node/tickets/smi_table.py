"""Reads the table that plain nvidia-smi prints.

Its columns have moved over the years, and pastes lose spaces, bars and line ends. So cells are
recognised by their order and their units, never by their position.
"""

import re
from dataclasses import dataclass, field, replace

from jaxcomm.core.node import CUT, Driver, Gpu, GpuProcess, MigSlice, pci_address
from jaxcomm.node.tickets import smi_values as values
from jaxcomm.node.tickets.reading import Reading, Span, without

_GAP = r"[\s|]{1,24}"
_START = r"(?<![^\s|])"
_NONE = r"N/A|ERR!|Unknown Error|Not Supported"
_MEMORY = r"\d{1,9} ?Mi?B"
_HEADER = (
    r"NVIDIA-SMI\s\S{1,20}\s(?:Driver|KMD)\sVersion:\s?(?P<driver>[\w./]{1,20})"
    r"(?:\sCUDA\s(?:UMD\s)?Version:\s?(?P<cuda>[\d.]{1,8}|N/A|ERR!))?"
)
_CARD = (
    rf"{_START}(?P<index>\d{{1,3}})\s(?P<name>[A-Za-z](?:(?!\n\d\d?\s)[^|=]){{0,60}}?)"
    rf"(?:\s|(?<=\.))(?:On|Off|WDDM|TCC|MCDM|N/A|ERR!)\*?{_GAP}"
    r"(?P<bus>[\w*]{4,9}:[\w*]{2}:[\w*]{2}\.\w|0000[\w:.]{0,12}(?![^\s|])"
    r"|[^\s|]{1,20}(?=\s(?:On|Off|N/A)\s?\|))"  # masked, or a Jetson's N/A
    rf"(?:\s(?P<display>On|Off|N/A|ERR!)"
    rf"(?:{_GAP}(?P<ecc>\d{{1,20}}|On|Off|{_NONE})\*?(?=[\s|]))?)?"
)
_SLICE = (
    rf"{_START}(?P<sliced>\d{{1,3}})(?:\s\d{{1,3}}){{3}}{_GAP}{_MEMORY}\s?/\s?{_MEMORY}{_GAP}"
    rf"\d{{1,4}}\s(?P<errors>\d{{1,20}}|N/A)[\s|\d]{{0,40}}?{_MEMORY}\s?/\s?{_MEMORY}"
)
_PROCESS = (
    rf"{_START}(?P<used>\d{{1,3}})\s(?:(?:(?:N/A|-|\d{{1,3}})\s){{2}})?(?P<pid>\d{{1,9}})\s"
    rf"(?:(?P<kind>[CGMO](?:\+[CGM]){{0,2}})\s(?P<program>[^|]{{0,200}}?)"
    rf"|(?P<old>[^\s|\d][^|\n]{{0,80}}?)(?=\s{_MEMORY}(?: ?\||\n|$)))"
    rf"\s?(?P<memory>{_MEMORY}|N/A)(?![^\s|])"
)
_PROCESSES = r"(?P<listing>(?:Processes|Compute processes):(?=\s?(?:\||GPU)))"
_PART = re.compile("|".join((_HEADER, _CARD, _SLICE, _PROCESSES, _PROCESS)))

_CUT_ROW = re.compile(
    rf"^\| ?(\d{{1,3}}) ((?={values.MODEL})[^|\n]{{1,60}}?)"
    r"(?: (?:On?|Off?|WDDM|TCC))?(?: ?\|[ 0]*)?$",
    re.M,
)
_BORDER = re.compile(r"[-=\u2013\u2014]{3}|\+[-\u2013\u2014]")
_SENSORS = re.compile(
    rf"(?P<fan>\d{{1,3}} ?%|{_NONE})\s?(?P<temperature>-?\d{{1,3}}C|{_NONE})\s?"
    rf"(?P<performance>P\d\d?|{_NONE})\s?(?P<power>\d{{1,4}}W|{_NONE})\s?/\s?"
    rf"(?P<cap>\d{{1,4}}W|{_NONE})"
)
_USAGE = re.compile(
    rf"(?:(?P<used>{_MEMORY}|N/A|ERR!)\s?/\s?(?P<total>{_MEMORY}|N/A|ERR!)"
    rf"|(?P<memory>Unknown Error|Not Supported|Insufficient Permissions|GPU is lost|ERR!|N/A))"
    rf"(?:{_GAP}(?P<utilization>\d{{1,3}} ?%|{_NONE})"
    rf"(?:\s(?P<mode>Default|E\.\s(?:Process|Thread)|Exclusive_?\w*|Prohibited|{_NONE})"
    rf"(?:{_GAP}(?P<MIG>(?:En|Dis)abled\*?|N/A|ERR!))?)?)?"
)
_WORDS = {"performance": "performance state", "cap": "power cap", "mode": "compute mode"}
_WORDS |= {"used": "memory", "total": "memory", "ecc": "ECC", "bus": "bus id"}
_LONGEST_CARD = 400


@dataclass
class _Table:
    driver: Driver = Driver()
    gpus: dict[int, Gpu] = field(default_factory=dict)
    slices: dict[int, list[int | None]] = field(default_factory=dict)  # the ECC errors of each
    processes: dict[int, list[GpuProcess]] | None = None
    is_closed: bool = True


def read(text: str) -> tuple[list[Reading], str]:
    tables, spans = [_Table()], []
    parts = list(_PART.finditer(text))
    for number, part in enumerate(parts):
        table = tables[-1]
        if part["driver"]:
            version = values.driver_version(part["driver"])
            tables.append(_Table(Driver("ok", None, version, values.version(part["cuda"]))))
        elif part["index"]:
            if int(part["index"]) in table.gpus:
                tables.append(table := _Table())
            end = parts[number + 1].start() if number + 1 < len(parts) else len(text)
            end = min(end, part.end() + _LONGEST_CARD)
            border = _BORDER.search(text, part.end(), end)
            gpu, read_too = _gpu(part, text, border.start() if border else end)
            table.gpus[int(part["index"])], table.is_closed = gpu, bool(border)
            spans += read_too
        elif part["listing"]:
            table.processes, table.is_closed = table.processes or {}, True
        elif int(part["sliced"] or part["used"]) not in table.gpus:
            continue
        elif part["sliced"]:
            errors = values.number(part["errors"])
            table.slices.setdefault(int(part["sliced"]), []).append(errors)
        elif part["kind"] not in values.DESKTOP:
            if part["old"] and table.processes is None:
                continue  # without a type, only the heading above shows that this is a process
            name = values.text(part["program"] or part["old"])
            process = GpuProcess(int(part["pid"]), name, values.mebibytes(part["memory"]))
            table.processes = table.processes or {}
            table.processes.setdefault(int(part["used"]), []).append(process)
        spans.append(part.span())
    rest, table = without(text, spans), tables[-1]
    if (cut := _CUT_ROW.search(rest)) and int(cut[1]) == max(table.gpus, default=-1) + 1:
        name = cut[2].rstrip(".") + CUT
        table.gpus[int(cut[1])], table.is_closed = Gpu(name, index=int(cut[1])), False
        rest = without(rest, [cut.span()])
    return [_reading(table) for table in tables if table.gpus or table.driver.version], rest


def _gpu(first: re.Match[str], text: str, end: int) -> tuple[Gpu, list[Span]]:
    """Parses a card from `first`, its first row, and the rows between that and `end`."""
    sensors = _SENSORS.search(text, first.end(), end)
    usage = _USAGE.search(text, sensors.end(), end) if sensors else None
    rows = [row for row in (sensors, usage) if row]
    cells = {name: first[name] or "" for name in ("name", "bus", "display", "ecc")}
    cells |= {name: cell or "" for row in rows for name, cell in row.groupdict().items()}
    errors, mode = values.number(cells["ecc"]), cells.get("mode", "")
    gpu = Gpu(
        name=values.text(cells["name"]) or Gpu.name,
        index=int(first["index"]),
        pci_address=pci_address(cells["bus"]),
        lost=values.lost(cells.values()),
        memory_total_mib=values.mebibytes(cells.get("total")),
        memory_used_mib=values.mebibytes(cells.get("used")),
        utilization=values.number(cells.get("utilization")),
        compute_mode="exclusive" if mode.startswith(("E.", "Ex")) else values.compute_mode(mode),
        ecc_enabled=errors is not None or {"On": True, "Off": False}.get(cells["ecc"]),
        ecc_uncorrected=errors,
        mig_enabled=values.flag(cells.get("MIG")),  # with a star it is only pending
        temperature=values.number(cells.get("temperature", "").removesuffix("C")),
        failed_readings=values.failed({_WORDS.get(k, k): cell for k, cell in cells.items()}),
    )
    return gpu, [row.span() for row in rows]


def _reading(table: _Table) -> Reading:
    gpus = []
    for index, gpu in table.gpus.items():
        if table.processes is not None:
            gpu = replace(gpu, processes=tuple(table.processes.get(index, ())))
        if errors := table.slices.get(index):
            worst = max((n for n in (*errors, gpu.ecc_uncorrected) if n is not None), default=None)
            slices = (MigSlice(),) * len(errors)
            gpu = replace(gpu, mig_enabled=True, mig_slices=slices, ecc_uncorrected=worst)
        gpus.append(gpu)
    return Reading(tuple(gpus), table.driver, open_ended=not table.is_closed, doubtful=not gpus)
