"""Opens a saved report."""

import json
import math
import re

from jaxcomm.core import codec
from jaxcomm.core.errors import UsageError
from jaxcomm.core.report import FORMAT, Report
from jaxcomm.core.values import KeptLeaf, unpacked

MOST_BYTES = 256 << 20
_DEEPEST_FACT = 20
_KEYS = ("format", "verdict", "results")


def read_report(path: str) -> Report:
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path!r}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"{path!r} is larger than {MOST_BYTES >> 20} MiB, which no report is")
    try:
        body = json.loads(data, parse_constant=_refuse, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        state = "is empty" if not data.strip() else f"is cut short, or is not JSON: {error}"
        raise UsageError(f"{path!r} {state}") from None
    if not isinstance(body, dict) or type(body.get("format")) is not int:
        raise UsageError(f"{path!r} is not a report of jaxcomm")
    if body["format"] > FORMAT:
        raise UsageError(f"{path!r} has format {body['format']}: it needs a newer jaxcomm")
    if body["format"] < 1 or not all(key in body for key in _KEYS):
        raise UsageError(f"{path!r} is not a report of jaxcomm")
    try:
        report = codec.decode(Report, body)
        _require_sense(report)
    except codec.DecodeError as error:
        raise UsageError(f"{path!r} is damaged: {error}") from None
    return report


def _require_sense(report: Report) -> None:
    if not all(
        m.devices and 0 <= m.size < 2**63 and m.seconds > 1e-12 for m in report.measurements
    ):
        raise codec.DecodeError("it holds an impossible measurement")
    for leaf in (leaf for result in report.results for leaf in result.values):
        _require_whole(leaf)
    values = [value for result in report.results for value in result.facts.values()]
    for _ in range(_DEEPEST_FACT):
        nested = (each for each in values if isinstance(each, (dict, list)))
        values = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    if values:
        raise codec.DecodeError("its facts are nested too deeply")


def _require_whole(leaf: KeptLeaf) -> None:
    try:
        sketch, noise = unpacked(leaf.sketch, 1), unpacked(leaf.noise, 1)
    except ValueError:
        sketch = noise = [math.nan]
    fits = (
        (sketch or leaf.is_sealed)
        and len(noise) in (0, len(sketch))
        and all(map(math.isfinite, sketch + noise))
    )
    if not (fits and re.fullmatch(r"([0-9]{1,18}(x|$)){0,64}", leaf.shape)):
        raise codec.DecodeError("it holds a leaf whose values cannot be read")


def _refuse(word: str) -> float:
    raise ValueError(f"{word} is not a number")


def _finite(text: str) -> float:
    return number if abs(number := float(text)) != float("inf") else _refuse(text)
