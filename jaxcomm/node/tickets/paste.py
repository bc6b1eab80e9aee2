"""Strips what a terminal, a log, Markdown or a web page has put around the output."""

import html
import re

from jaxcomm.node.tickets.reading import SEVERAL_NODES
from jaxcomm.node.tickets.smi_xml import START

# The header of topo -m is underlined, and a paste keeps the codes without their escape.
_COLOUR = re.compile(r"[\x1b\ufffd\u241b]\[[0-9;?]{0,40}[A-Za-z]|(?:\^\[)?\[[04]m")
_ESCAPED_LINES = re.compile(r"[|+)](?:\\r)?\\n")
_TAG = re.compile(r"</?(?:br|p|pre|code|details|summary|div|span|b)(?: [^<>\n]{0,200})?/?>")
_ENTITY = re.compile(r"&(?:lt|gt|amp|quot|#\d{2,3}|#x[0-9a-fA-F]{2});")
_MARKDOWN = re.compile(r"```[a-z]{0,12}$|`|(?<!\*)\*\*(?!\*)|\\(?=[|_*\[\]()+-])", re.M)
_QUOTE = re.compile(r"^[ \t]*>[> \t]*", re.M)
# Text before one of these is a log's prefix, if the next or the previous line has it too.
_LANDMARK = re.compile(
    r"\+-----|\|=====|\| NVIDIA-SMI|Attached GPUs|Driver Version +:|GPU \d{1,3}: [A-Z]"
    r"|GPU0\s{1,9}X\s|jaxlib: |</?nvidia_smi_log|\b(?:timestamp|index|name|uuid), "
)
_NO_PREFIX = re.compile(r"\|.|^\||,$|^[\s=+|-]*$|^<\?xml|^<!DOC")
_HOST = re.compile(r"(?=.*\d)[A-Za-z][\w.-]*:")
_RANK = re.compile(r" *(\d{1,5}): ")
_LONGEST_PREFIX, _MOST_PREFIXES = 160, 8


def cleaned(text: str) -> str:
    text = re.sub(r"\r+\n?", "\n", _COLOUR.sub("", text))
    text = re.sub("&nbsp;|&#160;", " ", text).replace("\u2502", "|")
    if START not in text:
        if _ESCAPED_LINES.search(text):  # a string of Python's, or of JSON
            text = re.sub(r"(?:\\r)?\\n", "\n", text).replace("\\t", "\t")
        text = _TAG.sub(lambda tag: "\n" if tag[0].startswith(("<br", "</p")) else "", text)
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    text = _QUOTE.sub("", _MARKDOWN.sub("", text))
    return "\n".join(_unwrapped(_without_prefixes(text.split("\n"))))


def squeezed(text: str) -> str:
    """Collapses spaces and drops empty lines, as a browser would, so no parser relies on them."""
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.split("\n"))))


def _without_prefixes(lines: list[str]) -> list[str]:
    shapes: dict[str, re.Pattern[str]] = {}
    prefixes, tries = set(), 0
    for number, line in enumerate(lines):
        landmark = _LANDMARK.search(line, 0, _LONGEST_PREFIX)
        prefix = line[: landmark.start()].strip() if landmark else ""
        if _NO_PREFIX.search(prefix):
            continue
        shape = re.sub(r"\d+", r"\\d+", r"\s+".join(map(re.escape, prefix.split())))
        if shape not in shapes and len(shapes) < _MOST_PREFIXES and (tries := tries + 1) < 200:
            pattern = re.compile(rf"\s*{shape} ?")
            if (
                sum(bool(pattern.match(near)) for near in lines[max(number - 1, 0) : number + 2])
                > 1
            ):
                shapes[shape] = pattern
        if shape in shapes:
            prefixes.add(prefix)
    if sum(bool(_HOST.fullmatch(prefix)) for prefix in prefixes) > 1:  # as pdsh and clush print
        raise ValueError(SEVERAL_NODES)
    if sum(bool(_RANK.fullmatch(f"{prefix} ")) for prefix in prefixes) > 1:  # srun mixes them
        lines = sorted(lines, key=lambda line: int(rank[1]) if (rank := _RANK.match(line)) else -1)
    for shape in sorted(shapes, key=len, reverse=True):
        lines = [line[m.end() :] if (m := shapes[shape].match(line)) else line for line in lines]
    return lines


def _unwrapped(lines: list[str]) -> list[str]:
    """Rejoins table rows that a narrow terminal wrapped, which it may do even inside a number."""
    rows: list[str] = []
    for line in lines:
        last = rows[-1] if rows else ""
        is_broken = last.startswith("|") and not last.endswith("|") and line.endswith("|")
        if is_broken and len(last) + len(line) in (79, 89, 91):  # the table's widths
            rows[-1] += line
        else:
            rows.append(line)
    return rows
