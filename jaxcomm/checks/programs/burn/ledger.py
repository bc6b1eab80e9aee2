"""Keeps a burn's running totals in constant memory, and reports them to the supervisor."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from jaxcomm.checks.burn.events import MOST_SAMPLES, Tally
from jaxcomm.checks.programs.cards import Checked
from jaxcomm.checks.programs.load import LONGEST_PAUSE
from jaxcomm.core.events import Notice, Sample
from jaxcomm.core.speed import shares_of_usual
from jaxcomm.core.task import Devices
from jaxcomm.core.text import name_devices
from jaxcomm.core.wire import Emit

_NOTICES = 10
_LEAST_SILENCE, _LONGEST_SILENCE = 5.0, 600.0

Key = tuple[str, str, int, bool]  # a check, its work, a device, and whether that is joint


class Ledger:
    def __init__(self, emit: Emit, devices: Devices, seconds: float) -> None:
        self._emit, self._devices, self._seconds = emit, devices, seconds
        self._tallies: dict[Key, Tally] = {}
        self._timed: dict[tuple[Key, bool], tuple[float, float]] = {}  # FLOP and seconds
        self._shares: dict[int, Counter[str]] = defaultdict(Counter)  # since the last sample
        self._start: float | None = None
        self._sampled = self._noticed = 0.0
        self._told = time.monotonic()

    def preparing(self, check: str) -> None:
        """Shows progress before the clock starts."""
        if time.monotonic() - self._told >= _LEAST_SILENCE:
            self._told = time.monotonic()
            self._emit(Notice(f"preparing {check} on {name_devices(self._devices)}"))

    def begin(self) -> float:
        """Starts the clock, and returns the time. Only runs from now on count towards a speed."""
        self._start = time.monotonic()
        return self._start

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start if self._start else 0.0

    def add(self, check: str, work: str, checked: Sequence[Checked]) -> None:
        timed = {}
        # A batch in which all devices paused has timed the host. It counts only if all batches do.
        paused = all(each.seconds > LONGEST_PAUSE for each in checked)
        for each in checked:
            key = (check, work, each.device, each.joint)
            tally = self._tallies.get(key, Tally(check, work, each.device, joint=each.joint))
            tally = replace(tally, runs=tally.runs + each.runs, wrong=tally.wrong + each.wrong)
            if each.flop and self._start:
                flop, seconds = self._timed.get((key, paused), (0.0, 0.0))
                self._timed[key, paused] = (flop + each.flop, seconds + each.seconds)
                flop, seconds = self._timed.get((key, False)) or self._timed[key, True]
                tally = replace(tally, speed=flop / seconds)
                timed[each.device] = each.flop / each.seconds
            if each.wrong:
                tally = replace(
                    tally, last=round(self.elapsed, 1), physical=tally.physical or each.physical
                )
            if each.wrong and tally.first is None:
                tally = replace(tally, first=tally.last, detail=each.detail)
                self._emit(tally)
                where = name_devices(self._devices if each.joint else [each.device])
                self._emit(Notice(f"{check}: a wrong result on {where} ({work})"))
            self._tallies[key] = tally
        shares = shares_of_usual(self.speeds(check, work))
        for device, speed in timed.items():
            share = (
                shares.get(device, 1.0) * speed / self._tallies[check, work, device, False].speed
            )
            self._shares[device].update({"steps": 1, "percent": round(100 * share)})

    def speeds(self, check: str, work: str) -> dict[int, float]:
        own = (self._tallies.get((check, work, device, False)) for device in self._devices)
        return {tally.device: tally.speed for tally in own if tally}

    def report_if_due(self) -> None:
        now = self.elapsed
        if now - self._sampled >= self._seconds / MOST_SAMPLES:
            self._sampled = now
            self.report()
        if now - self._noticed >= min(
            max(self._seconds / _NOTICES, _LEAST_SILENCE), _LONGEST_SILENCE
        ):
            self._noticed, tallies = now, self._tallies.values()
            runs, wrong = sum(each.runs for each in tallies), sum(each.wrong for each in tallies)
            done = f"{now:.0f} of {self._seconds:g} s on {name_devices(self._devices)}"
            self._emit(Notice(f"{done}: {runs:,} results checked, {wrong:,} wrong"))

    def report(self) -> None:
        for tally in self._tallies.values():
            self._emit(tally)
        for device, own in self._shares.items():
            self._emit(Sample("speed", device, time.monotonic(), own["percent"] // own["steps"]))
        self._shares.clear()
