"""Which calls of a function were judged, and what they left unproved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jaxcomm.core.events import Facts, Note, NotTested, Outcome
from jaxcomm.core.text import count, some
from jaxcomm.verification.events import Examined, Ran

_RANGES_SHOWN = 12


@dataclass
class Coverage:
    judged: set[int] = field(default_factory=set)
    calls: int = 0
    devices: set[int] = field(default_factory=set)
    unmoved: dict[str, None] | None = None

    def take(self, outcome: Outcome) -> None:
        for ran in outcome.events_of(Ran):
            self.calls, self.devices = max(self.calls, ran.step), {*self.devices, *ran.devices}
            for examined in outcome.events_of(Examined):
                self.judged.add(ran.step)
                still = (x for x in examined.unmoved if self.unmoved is None or x in self.unmoved)
                self.unmoved = dict.fromkeys(still)

    def events(self) -> Iterator[Facts | Note | NotTested]:
        judged = sorted(self.judged)
        yield from (Facts(calls=self.calls), Note("judged calls", judged))
        if 0 < len(judged) < self.calls:
            rest = f"{self.calls - len(judged):,} of its {count(self.calls, 'call')}"
            which = some(ranges(judged), _RANGES_SHOWN)
            yield NotTested(f"{rest}, beyond a look for NaN; judged were {which}")
        if self.unmoved:
            yield Note("never moved", list(self.unmoved))
            text = f"{some(self.unmoved, 4)}, which never moved or was only ever zero"
            yield NotTested(f"{text}, in the {count(len(judged), 'call')} judged")


def ranges(numbers: Sequence[int]) -> Iterator[str]:
    """Writes sorted numbers as runs, such as 1-5 and 80."""
    present = set(numbers)
    firsts = (n for n in numbers if n - 1 not in present)
    lasts = (n for n in numbers if n + 1 not in present)
    return (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
