"""The specification of a planted fault: KIND,TARGET[,OPTION...]."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from jaxcomm.core.errors import UsageError
from jaxcomm.core.text import parse_size, size_text

VALUE_KINDS = ("bitflip", "zeros", "stale", "swap", "nan", "scale", "bf16")
KINDS = (*VALUE_KINDS, "drop-reduce", "hang", "crash", "slow")

_TARGET = re.compile(r"device=([0-9]{1,6})|link=([0-9]{1,6})-([0-9]{1,6})")
_UNLESS = re.compile(r"unless=([A-Za-z_][A-Za-z0-9_]*)=(.*)")
# Any other comma belongs to the value of unless, as in NCCL_ALGO=Ring,Tree.
_NEXT_OPTION = re.compile(r",\s*(?=(?:rate|min-size|unless)=)")


@dataclass(frozen=True)
class Fault:
    kind: str
    target: tuple[int, ...]  # one device, or the two ends of a link
    unless: tuple[str, str] | None = None
    rate: float = 1.0  # the fraction of the operations that it acts on
    min_size: int = 0  # it spares operations whose operands on a device all have fewer bytes

    def __str__(self) -> str:
        noun = "device" if len(self.target) == 1 else "link"
        words = [self.kind, f"{noun}={'-'.join(map(str, self.target))}"]
        words += [f"rate={self.rate}"] if self.rate < 1 else []
        words += [f"min-size={size_text(self.min_size)}"] if self.min_size else []
        words += [f"unless={'='.join(self.unless)}"] if self.unless else []
        return ",".join(words)

    def is_present(self, environment: Mapping[str, str]) -> bool:
        return self.unless is None or environment.get(self.unless[0]) != self.unless[1]

    def require_target(self, devices: int) -> None:
        if max(self.target) >= devices:
            raise UsageError(
                f"--inject {self}: there is no device {max(self.target)}; "
                f"this run has devices 0 to {devices - 1}"
            )


def parse_fault(spec: str) -> Fault:
    try:
        return _parse(spec)
    except ValueError as error:
        raise UsageError(f"--inject {spec!r}: {error}") from None


def _parse(spec: str) -> Fault:
    kind, *rest = (part.strip() for part in spec.split(",", 2))
    if kind not in KINDS:
        raise ValueError(f"the kind must be one of {', '.join(KINDS)}")
    where = _TARGET.fullmatch(rest[0]) if rest else None
    if not where:
        raise ValueError(f"give a target, as in {kind},device=3 or {kind},link=1-2")
    target = tuple(sorted(int(end) for end in where.groups() if end is not None))
    if len(set(target)) < len(target):
        raise ValueError("a link joins two different devices")
    fault, options = Fault(kind, target), _NEXT_OPTION.split(rest[1]) if rest[1:] else []
    if len({option.partition("=")[0] for option in options}) < len(options):
        raise ValueError("an option is given twice")
    for option in options:
        fault = _with_option(fault, option.strip())
    return fault


def _with_option(fault: Fault, option: str) -> Fault:
    name, _, value = option.partition("=")
    if unless := _UNLESS.fullmatch(option):
        return replace(fault, unless=(unless[1], unless[2]))
    if name == "rate":
        if not 0 < (rate := _number(value)) <= 1:
            raise ValueError("rate must be above 0 and at most 1, as in rate=0.03")
        return replace(fault, rate=rate)
    if name == "min-size":
        if (size := parse_size(value)) is None:
            raise ValueError("min-size takes a number of bytes, such as 4096 or 1M")
        return replace(fault, min_size=size)
    raise ValueError("only rate=P, min-size=BYTES and unless=VAR=VALUE may follow the target")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
