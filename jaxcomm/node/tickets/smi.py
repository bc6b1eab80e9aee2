"""Reads saved output of nvidia-smi, in the forms in which people save it."""

import re
import sys
from collections.abc import Iterator

from jaxcomm.core.decoding import decoded, is_binary
from jaxcomm.core.errors import UsageError
from jaxcomm.core.node import Driver, Node, SavedOutput
from jaxcomm.core.text import some
from jaxcomm.node.tickets import (
    jax_info,
    joining,
    paste,
    smi_csv,
    smi_list,
    smi_messages,
    smi_query,
    smi_table,
    smi_topology,
    smi_xml,
)
from jaxcomm.node.tickets.reading import Reading

MAX_BYTES = 8 << 20
_FORMS = (
    "nvidia-smi -q -x, -q, -L, topo -m, nvlink -s, --query-gpu=name,... --format=csv or its table, "
    "or of jax.print_environment_info()"
)
_NO_DEVICES = "No devices were found"
_REASONS = {
    r"nvidia-smi'?:? (?:command )?not found|not found: nvidia-smi|nvidia-smi' is not recognized": (
        "nvidia-smi was not found on that machine"
    ),
    r"NVIDIA-SMI \d": "nvidia-smi's table has no row of a GPU; save nvidia-smi -q -x",
    r"NVSMI LOG|<nvidia_smi_log": "it lists no GPU",
    r"^(?:index, )?(?:name|uuid)\b": "it lists no GPU below its header",
    r", (?:GPU-[0-9a-f]|\d{1,9} MiB)|^(?:\d{1,3}, )?(?:NVIDIA|Tesla)[^,\n]{1,80},": (
        "it is CSV with no header that names its columns; leave out noheader"
    ),
}
_HEADINGS = (
    r"GPU Name|Persistence-M|TCC/WDDM|Driver-Model|Bus-Id|Disp\.A|Volatile Uncorr\. ECC"
    r"|Fan Temp Perf|Pwr:Usage/Cap|Memory-Usage|GPU-Util|Compute M\.|MIG M\.|MIG devices:"
    r"|GPU GI CI(?: MIG)?|(?:GPU )?PID|(?:Type )?Process name|GPU Memory|ID ID(?: Dev)?"
    r"|(?:Shared )?BAR1-Usage|Usage|\bVol\b|Shared|SM Unc|CE ENC DEC OFA JPG|\bECC(?= ?\|)"
    r"|No running (?:compute )?processes found|No MIG devices found|NVSMI LOG"
    r"|\d{1,3} Not Supported"
    r"|(?:CPU|NUMA) Affinity|GPU NUMA ID|(?:NIC )?Legend:|X = Self|NIC\d+: \w+"
    r"|(?:SYS|SOC|NODE|PHB|PXB|PIX|NV#) = Connection traversing[\w ()#,./-]{0,120}"
    r"|[A-Z][a-z]{2} [A-Z][a-z]{2} \d\d? \d\d:\d\d:\d\d \d{4}"
    r"|<\?xml[^>]{0,80}>|<!DOCTYPE[^>]{0,80}>"
)
_SILENT = re.compile(_HEADINGS)
_COMMAND = re.compile(
    r"(?:^!?|[$#>%\u276f] ?)(?:sudo )?nvidia-smi(?:\.exe)?(?: -.*| topo.*| nvlink.*)?$"
    r"|(?<![\d ])[$#]$| [$%\u276f]$|^(?:PS )?[A-Z]:\\.*>$"
    r"|print_environment_info\(|^import jax$"
)
_WORD = re.compile(r"[^\W_]{2}")


def read_file(path: str) -> Node:
    """Parses a file of saved output. The path `-` means standard input."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_BYTES + 1)
        return parse(data)
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"cannot use {path!r}: {error}") from None


def parse(data: bytes) -> Node:
    content = paste.cleaned(_text(data))
    messages, rest = smi_messages.read(content)
    # Each parser removes its own part of the text. The output of -q has no clear end, so is last.
    readings: list[Reading] = []
    for read in (smi_xml.read, smi_csv.read):
        found, rest = read(rest)
        readings += found
    jax, rest = jax_info.read(paste.squeezed(rest))
    for read in (smi_table.read, smi_list.read, smi_topology.read, smi_query.read):
        found, rest = read(paste.squeezed(rest))
        readings += found
    if jax and not messages.lost and not any(reading.gpus for reading in readings):
        readings.append(Reading(jax.gpus))
    joined = joining.join(readings, messages.lost)
    driver = messages.failure or joined.driver
    if not joined.gpus and not messages.failure and not messages.warnings:
        if _NO_DEVICES not in rest and driver.cards != 0 and not (jax and jax.other_platform):
            raise ValueError(_why_not(content))
        driver = Driver("absent", _NO_DEVICES) if _NO_DEVICES in rest else Driver()
    if not joined.gpus or messages.lost:
        rest = rest.replace(_NO_DEVICES, "")
    saved = SavedOutput(
        warnings=messages.warnings,
        chosen=joined.chosen,
        whole=joined.whole,
        open_ended=joined.open_ended,
        versions=jax.versions if jax else {},
        jax_gpus=len(jax.gpus) if jax else 0,
        jax_fell_back=bool(jax and jax.other_platform == "cpu" and not jax.cpu_wanted),
        notes=(*joined.notes, *_notes(joined, jax)),
        unread=lines_of(rest),
    )
    return Node(driver, joined.gpus, joined.pairs, saved=saved)


def _text(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    content = "".join(decoded([data]))
    if is_binary(content):
        raise ValueError("it is not a text file")
    if not content.strip():
        raise ValueError("it is empty")
    return content


def _notes(joined: Reading, jax: jax_info.JaxInfo | None) -> Iterator[str]:
    if joined.open_ended:
        yield "The table is cut off: more GPUs may follow."
    indices = {gpu.index or 0 for gpu in joined.gpus}
    if not joined.driver.cards and (gaps := set(range(max(indices, default=0))) - indices):
        yield f"The file leaves out GPU {some(map(str, sorted(gaps)))}."
    if jax and jax.gpus and len(jax.gpus) != len(joined.gpus):
        yield f"Why JAX counts {len(jax.gpus)} of the GPUs, and nvidia-smi {len(joined.gpus)}."
    if jax and jax.other_platform:
        yield f"JAX runs on {jax.other_platform} there."


def _why_not(content: str) -> str:
    reasons = (why for mark, why in _REASONS.items() if re.search(mark, content, re.M))
    return next(reasons, f"it is not the output of {_FORMS}")


def lines_of(rest: str) -> tuple[str, ...]:
    lines = (" ".join(_SILENT.sub("", line).split()) for line in dict.fromkeys(rest.split("\n")))
    spoken = (line for line in lines if _WORD.search(line))
    unread = (line for line in spoken if len(line) > 1000 or not _COMMAND.search(line))
    return tuple(dict.fromkeys(line.strip("|+=- ") for line in unread))
