"""The processes of the user's command, as /proc shows them."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from jaxcomm.engine.process import SAMPLE_SECONDS, ActivityMeter, read_proc, stat_of


class Member(NamedTuple):
    proc_id: str
    pid: int  # in this PID namespace, while /proc may belong to an outer one
    name: str
    is_in_our_group: bool


def descendants(root: str | None) -> list[Member]:
    children = defaultdict(list)
    for proc_id in filter(str.isdigit, os.listdir("/proc")):
        if (stat := stat_of(proc_id)) and stat[0] != b"Z":
            children[stat[1].decode()].append((proc_id, stat[2]))
    found, level, group = list(children[root or ""]), len(_pids("self")), stat_of("self")[2]
    for proc_id, _ in found:
        found += children[proc_id]
    members = []
    for proc_id, its_group in found:
        if pids := _pids(proc_id)[level - 1 :]:
            name = read_proc(proc_id, "comm").decode(errors="replace").strip()
            members.append(Member(proc_id, int(pids[0]), name, its_group == group))
    return members


def send(number: int, members: Iterable[Member]) -> None:
    for member in members:
        with contextlib.suppress(OSError):
            os.kill(member.pid, number)


def _pids(proc_id: str) -> list[bytes]:
    lines = re.findall(rb"^(?:NSpid|Pid):(.*)", read_proc(proc_id, "status"), re.M)
    return lines[-1].split() if lines else []


class WorkMeter:
    """Tells whether any process computes, reads, writes or waits for storage."""

    def __init__(self) -> None:
        self._meters: dict[str, ActivityMeter] = {}
        self._written: dict[str, list[bytes]] = {}
        self._sampled_at, self._is_at_work = time.monotonic(), True

    def is_at_work(self, root: str | None) -> bool:
        if time.monotonic() - self._sampled_at >= SAMPLE_SECONDS:
            ids = [member.proc_id for member in descendants(root)]
            self._meters = {each: self._meters.get(each) or ActivityMeter() for each in ids}
            written = {each: read_proc(each, "io").split()[3:4] for each in ids}
            activities = {meter.read(each) for each, meter in self._meters.items()}
            waits = any(stat_of(each)[:1] == [b"D"] for each in ids)
            self._is_at_work = bool(activities - {"idle"}) or waits or written != self._written
            self._written, self._sampled_at = written, time.monotonic()
        return self._is_at_work
