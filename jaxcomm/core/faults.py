"""The specification of a planted fault: KIND,TARGET[,unless=VAR=VALUE]."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxcomm.core.errors import UsageError

VALUE_KINDS = ("bitflip", "zeros", "stale", "swap", "nan", "scale", "bf16")
KINDS = (*VALUE_KINDS, "drop-reduce", "hang", "crash", "slow")

_TARGET = re.compile(r"device=([0-9]{1,6})|link=([0-9]{1,6})-([0-9]{1,6})")
_UNLESS = re.compile(r"unless=([A-Za-z_][A-Za-z0-9_]*)=(.*)")


@dataclass(frozen=True)
class Fault:
    kind: str
    target: tuple[int, ...]  # one device, or the two ends of a link
    unless: tuple[str, str] | None = None

    def __str__(self) -> str:
        noun = "device" if len(self.target) == 1 else "link"
        unless = f",unless={'='.join(self.unless)}" if self.unless else ""
        return f"{self.kind},{noun}={'-'.join(map(str, self.target))}{unless}"

    def is_present(self, environment: Mapping[str, str]) -> bool:
        return self.unless is None or environment.get(self.unless[0]) != self.unless[1]

    def require_target(self, devices: int) -> None:
        if max(self.target) >= devices:
            raise UsageError(
                f"--inject {self}: there is no device {max(self.target)}; "
                f"this run has devices 0 to {devices - 1}"
            )


@dataclass(frozen=True)
class FaultActed:
    """A worker's word that a planted fault took effect. It is no Event, so no trial can hold it."""

    fault: str


def parse_fault(spec: str) -> Fault:
    def refuse(reason: str) -> UsageError:
        return UsageError(f"--inject {spec!r}: {reason}")

    kind, *rest = (part.strip() for part in spec.split(",", 2))
    if kind not in KINDS:
        raise refuse(f"the kind must be one of {', '.join(KINDS)}")
    where = _TARGET.fullmatch(rest[0]) if rest else None
    if not where:
        raise refuse(f"give a target, as in {kind},device=3 or {kind},link=1-2")
    target = tuple(sorted(int(end) for end in where.groups() if end is not None))
    if len(set(target)) < len(target):
        raise refuse("a link joins two different devices")
    if len(rest) == 1:
        return Fault(kind, target)
    unless = _UNLESS.fullmatch(rest[1])
    if not unless:
        raise refuse("only unless=VAR=VALUE may follow the target")
    return Fault(kind, target, (unless[1], unless[2]))
