"""pytest --jaxcomm-verify. It runs in the tests' own process, without a supervisor."""

import os
import threading
from collections import defaultdict

from jaxcomm.core.events import Done, Failed, Phase
from jaxcomm.core.node import Node
from jaxcomm.core.trial import Breakdown, Outcome
from jaxcomm.core.wire import Event, FromWorker
from jaxcomm.device import backend
from jaxcomm.node.devices import machine_of
from jaxcomm.verification.cases import Judged
from jaxcomm.verification.command.results import WatchedCall, judge_calls
from jaxcomm.verification.events import NoProgram, Observe, ProgramCall
from jaxcomm.verification.programs.live import hooks
from jaxcomm.verification.programs.live.observer import Observer


class Recorder:
    """Watches every call from now on."""

    def __init__(self, settings: Observe) -> None:
        self._calls: dict[int, WatchedCall] = {}
        self._events: dict[int, list[Event]] = defaultdict(list)  # of each thread's open call
        self._observer = Observer(settings, self._take, supervised=False)
        hooks.install(self._observer)

    def judge(self) -> list[Judged]:
        """The programs that have run since it was last asked, whenever they were examined."""
        numbers, self._observer.called = self._observer.called, set()
        if not (calls := [self._calls[n] for n in sorted(numbers) if n in self._calls]):
            return []
        machine = machine_of(Node(), backend.describe(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        return judge_calls(calls, machine)

    def _take(self, event: FromWorker) -> None:
        if not isinstance(event, (Done, Failed)):
            assert isinstance(event, Event)
            self._events[threading.get_ident()].append(event)
            return
        began, *events = self._events.pop(threading.get_ident())
        assert isinstance(began, ProgramCall)
        outcome = Outcome(tuple(events))
        if isinstance(event, Failed):
            broke = Breakdown("raised", event.message, outcome.events_of(Phase)[-1])
            outcome = Outcome(outcome.events, broke)
        if earlier := self._calls.get(began.number):
            earlier.outcomes.append(outcome)
        elif not outcome.events_of(NoProgram):
            self._calls[began.number] = WatchedCall(began, "", [outcome])
