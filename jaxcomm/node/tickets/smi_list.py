"""Reads the output of nvidia-smi -L or nvlink -s, on many lines or on one."""

import re
from dataclasses import replace

from jaxcomm.core.node import CUT, Gpu, MigSlice
from jaxcomm.node.tickets import smi_values as values
from jaxcomm.node.tickets.reading import Reading, Span, without

_NEXT = r"GPU\s\d{1,3}\s?:"
_UUID = rf"(?:(?!{_NEXT})[^)\n]){{0,80}}(?:\n[0-9a-f-]{{1,40}}(?=\)))?"
_ENTRY = re.compile(
    rf"GPU\s(?P<index>\d{{1,3}})\s?:\s(?:"
    rf"(?P<name>(?:(?!{_NEXT})[^\n]){{1,100}}?(?:\n[\w -]{{1,40}}?)??)"
    rf"\s?\((?:UUID|S/N):?\s?(?P<uuid>{_UUID})\)?"
    # Without a UUID, only its capitals tell a name from a sentence.
    rf"|(?P<bare>(?={values.MODEL})[\w-]{{1,40}}"
    rf"(?: (?!{_NEXT}|MIG )(?:[A-Z0-9][\w-]{{0,30}}|with(?= Max)|\([A-Z][a-z]+\))){{0,9}})"
    rf"(?=[,;.]?(?:$|\s{_NEXT}| MIG | [(\[<])))"
    rf"|(?P<slice>MIG \S{{1,30}})\sDevice\s\d{{1,3}}:(?:\s\(UUID:\s?(?P<part>{_UUID})\)?)?",
    re.M,
)
# nvlink -s prints these under each card's line.
_LINK = re.compile(
    r"\sLink\s?\d{1,3}\s?:\s?(?:(?P<speed>\d{1,4})[\d.,]{0,8}\s?GB/s|(?i:<inactive>))"
)
_NO_LINK = re.compile(
    r"(?i)\sNVML: Unable to retrieve NVLink information as all links are inActive"
)
_SLOW_SHARE = 0.8


def read(text: str) -> tuple[list[Reading], str]:
    lists: list[tuple[bool, dict[int, Gpu]]] = []
    slices: list[MigSlice] = []
    spans: list[Span] = []
    owned: list[tuple[dict[int, Gpu], int, list[MigSlice]]] = []
    for entry in _ENTRY.finditer(text):
        end = entry.end()
        if entry["slice"]:
            slices.append(MigSlice(entry["slice"], values.uuid(entry["part"])))
        else:
            index, slices = int(entry["index"]), []
            follows = bool(spans) and entry.start() - spans[-1][1] < 4
            is_bare = bool(entry["bare"]) and not (
                follows and not lists[-1][0] and index not in lists[-1][1]
            )
            if not lists or index in lists[-1][1] or lists[-1][0] != is_bare:
                lists.append((is_bare, {}))
            gpus = lists[-1][1]
            name = values.text(entry["name"] or entry["bare"]) or Gpu.name
            if entry["bare"] and entry.end() == len(text) and _starts_another(name, gpus):
                name += CUT
            uuid = values.uuid((entry["uuid"] or "").replace("\n", ""))
            failed = values.failed({"name": entry["name"] or "", "UUID": entry["uuid"] or ""})
            gpus[index] = Gpu(name, uuid, index=index, failed_readings=failed)
            gpus[index], end = _with_nvlinks(gpus[index], text, end)
            owned.append((gpus, index, slices))
        if lists:
            spans.append((entry.start(), end))
    for gpus, index, parts in owned:
        if parts:
            gpus[index] = replace(gpus[index], mig_enabled=True, mig_slices=tuple(parts))
    readings = [Reading(tuple(gpus.values()), doubtful=is_bare) for is_bare, gpus in lists]
    return readings, without(text, spans)


def _with_nvlinks(gpu: Gpu, text: str, position: int) -> tuple[Gpu, int]:
    """Reads the links that follow a card's line, and returns where they end."""
    if none := _NO_LINK.match(text, position):
        return replace(gpu, nvlinks_up=0), none.end()
    speeds = []
    while link := _LINK.match(text, position):
        speeds.append(int(link["speed"] or 0))
        position = link.end()
    if speeds:
        gpu = replace(gpu, nvlinks_up=len(speeds) - speeds.count(0), nvlinks_down=speeds.count(0))
    if any(0 < speed < _SLOW_SHARE * max(speeds) for speed in speeds):
        gpu = replace(gpu, fabric_problems=("a slow link",))
    return gpu, position


def _starts_another(name: str, gpus: dict[int, Gpu]) -> bool:
    """Returns whether the name is a prefix of another card's, so the paste may have cut it."""
    return any(gpu.uuid and gpu.name != name and gpu.name.startswith(name) for gpu in gpus.values())
