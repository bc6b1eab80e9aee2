"""The report: all that a run found. Every output is rendered from it."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jaxcomm.core import codec, platforms, sealing
from jaxcomm.core.costs import Cost, CostChange
from jaxcomm.core.events import (
    Breakdown,
    Comparison,
    Device,
    Facts,
    Measurement,
    Operation,
    Phase,
    Sample,
)
from jaxcomm.core.node import Driver, Gpu, GpuPair, Host, Machine, Nccl, Node
from jaxcomm.core.pipeline_plan import PipelinePlan
from jaxcomm.core.platforms import PlatformName
from jaxcomm.core.task import Devices, Level, Link, Task
from jaxcomm.core.values import KeptLeaf

FORMAT = 1

Status = Literal["pass", "warn", "fail", "skip", "error"]
WORST_FIRST: tuple[Status, ...] = ("fail", "error", "warn", "pass", "skip")
Verdict = Literal["pass", "warn", "fail", "error"]
Severity = Literal["fail", "warn", "info"]
Decision = Literal["upgrade", "pin", "workaround"]
# These strings are part of the report format, so they must not be reworded.
NoteTopic = Literal[
    "other values", "not compared", "now warns", "collectives changed", "slower", "bigger"
]
ChangeKind = Literal[
    "newly wrong",
    "vanished",
    "fixed",
    "wrong in both",
    "changed beyond rounding",
    "values not compared",
    "changed within rounding",
    "identical",
    "only compiled",
    "new",
    "not run",
]


@dataclass(frozen=True)
class Timeline:
    """What one rank did before a breakdown: its last phases, each with the run's seconds."""

    devices: Devices
    phases: tuple[tuple[float, str], ...]  # the last entry says how it ended


@dataclass(frozen=True)
class Result:
    """The outcome of one check."""

    id: str
    status: Status
    detail: str = ""  # why it did not pass
    seconds: float = 0.0
    devices: Devices = ()  # those that took part
    comparisons: dict[str, int] = field(default_factory=dict)  # how many, by method
    error: float | None = None  # of the calibrated comparison that came nearest to its bound
    bound: float | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    wrong: tuple[Comparison, ...] = ()  # the first few that failed
    breakdowns: tuple[Breakdown, ...] = ()  # likewise
    tries: int | None = None  # under --soak
    failures: int | None = None
    digest: str | None = None  # equal in two reports where the values were identical
    timelines: tuple[Timeline, ...] = ()  # of the first breakdown
    pairs: dict[str, Status] = field(default_factory=dict)  # by ends, such as "1-2"
    values: tuple[KeptLeaf, ...] = ()
    costs: tuple[Cost, ...] = ()  # of its programs, under --target and in gate and bisect

    @property
    def was_only_compiled(self) -> bool:
        return bool(self.costs) and not (self.comparisons or self.known.calls)

    @functools.cached_property
    def known(self) -> Facts:
        return Facts.read(self.facts)

    def knowing(self, facts: Facts) -> "Result":
        return replace(self, facts=self.facts | facts.saved())


@dataclass(frozen=True)
class Cure:
    """Environment variables to set or unset, or an edit, with which a failure goes away."""

    env: dict[str, str]
    verified: bool
    unset: tuple[str, ...] = ()
    still_broken: tuple[str, ...] = ()  # checks
    change: str | None = None  # to the user's code: a line of description, then code


@dataclass(frozen=True)
class Place:
    """The ranks, hosts and GPUs that printed a message, as the log itself names them."""

    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()  # ordinals or PCI addresses


@dataclass(frozen=True)
class Finding:
    """One cause and its culprit, however many checks it broke."""

    cause: str
    severity: Severity
    summary: str
    devices: Devices = ()
    links: tuple[Link, ...] = ()
    suspects: tuple[int | Link, ...] = ()  # where the evidence cannot decide
    evidence: tuple[str, ...] = ()
    advice: str = ""
    cure: Cure | None = None
    checks: tuple[str, ...] = ()  # those that it broke, the most telling first
    rerun: str | None = None  # the command that repeats the first of them
    place: Place | None = None  # from explain, where `suspects` holds ranks
    consequence_of: str | None = None
    nodes: tuple[str, ...] = ()  # in a report of several: where the culprits are
    operation: Operation | None = None  # from verify: where the program goes wrong
    axis: str | None = None  # from verify: the mesh axis that it is about
    allowed: bool = False  # by --allow, so it does not count
    allow_with: str | None = None  # where it may be intended: the narrowest option that allows it


@dataclass(frozen=True)
class Change:
    """What became of one result between two reports."""

    id: str
    kind: ChangeKind
    old: Status | None
    new: Status | None
    detail: str = ""
    notes: tuple[str, ...] = ()  # each starts with its topic, such as "slower: "

    def notes_on(self, *topics: NoteTopic) -> list[str]:
        return [note for note in self.notes if note.partition(": ")[0] in topics]


@dataclass(frozen=True)
class Curve:
    """A scalar result, such as a loss, from step to step. None stands for NaN or infinity."""

    id: str = ""
    leaf: str = ""
    old: tuple[float | None, ...] = ()
    new: tuple[float | None, ...] = ()


@dataclass(frozen=True)
class Changes:
    """How two reports differ."""

    results: tuple[Change, ...]
    settings: tuple[tuple[str, str | None, str | None], ...]  # a name, its old and its new value
    costs: tuple[CostChange, ...] = ()
    curves: tuple[Curve, ...] = ()


@dataclass(frozen=True)
class Bisection:
    last_good: str
    first_bad: str | None  # None where releases that did not run leave several candidates
    candidates: tuple[str, ...]


@dataclass(frozen=True)
class NodeSummary:
    """One node in a report of several."""

    name: str
    verdict: Verdict
    summary: str
    devices: Devices = ()
    traits: dict[str, str] = field(default_factory=dict)  # what should be alike on all nodes
    plan: PipelinePlan | None = None  # in which the devices have the node's own numbers


@dataclass(frozen=True)
class Report:
    """All that a run found. docs/reports.md describes the keys."""

    format: int = FORMAT
    command: str = "check"
    verdict: Verdict = "error"
    summary: str = ""
    platform: PlatformName | None = None
    gpus: tuple[Gpu, ...] = ()
    devices: tuple[Device, ...] = ()
    results: tuple[Result, ...] = ()
    findings: tuple[Finding, ...] = ()
    not_tested: tuple[str, ...] = ()
    planted: tuple[str, ...] = ()
    level: Level | None = None
    seed: int | None = None
    strict: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    logs: str | None = None  # the folder that --logs filled
    hostname: str = ""
    started: str = ""
    seconds: float = 0.0
    measurements: tuple[Measurement, ...] = ()
    driver: Driver = Driver()
    gpu_pairs: tuple[GpuPair, ...] = ()
    host: Host | None = None
    nccl: Nccl | None = None
    changes: Changes | None = None  # from compare, or --baseline
    bisection: Bisection | None = None
    decision: Decision | None = None  # from gate
    nodes: tuple[NodeSummary, ...] = ()
    rounds: int = 0  # of checks between nodes; the tasks of one round run side by side
    samples: tuple[Sample, ...] = ()  # from burn
    allow: tuple[str, ...] = ()
    ordered: tuple[str, ...] = ()  # from accept: each --expect
    plan: PipelinePlan | None = None  # of a mixed box

    def changed(self, *kinds: ChangeKind) -> set[str]:
        """Returns the ids of the results that have changed in these ways since the baseline."""
        changes = self.changes.results if self.changes else ()
        return {change.id for change in changes if change.kind in kinds}

    @property
    def machine(self) -> Machine:
        """Rebuilds what the run knew about its machine."""
        node = Node(self.driver, self.gpus, self.gpu_pairs, self.host, self.nccl)
        mask = self.environment.get("CUDA_VISIBLE_DEVICES")
        return Machine(platforms.named(self.platform), self.devices, node, self.versions, mask=mask)

    @property
    def exit_code(self) -> int:
        """Returns 0 for a pass or a warning, 1 for a failure, and 2 if there is no verdict."""
        return {"pass": 0, "warn": 0, "fail": 1, "error": 2}[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as it is saved, without what could give away an argument."""
        report: dict[str, Any] = codec.encode(
            replace(self, results=tuple(map(_sealed, self.results)))
        )
        for row, measured in zip(report["measurements"], self.measurements, strict=True):
            row.update(algbw=measured.algbw, busbw=measured.busbw)
        return report

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"


def _sealed(result: Result) -> Result:
    if not any(leaf.variety for leaf in result.values):
        return result
    values = sealing.sealed(result.values)
    return replace(result, values=values, digest=sealing.short_digest(result.digest, values))


class Progress:
    """An observer of a run that shows nothing. The terminal's observer overrides its methods."""

    def working(self, task: Task | None, phase: Phase) -> None:
        """Reports that a worker has entered a new phase."""

    def begin(
        self,
        machine: Machine,
        checks: Sequence[str],
        planted: Sequence[str] = (),
        nodes: Sequence[str] = (),
    ) -> None:
        """Reports the devices, and the checks that will have a result."""

    def notice(self, text: str) -> None:
        """Reports the progress of a long task."""

    def found(self, cause: str, summary: str) -> None:
        """Reports a culprit that the diagnosis has named while the run goes on."""

    def finished(self, result: Result) -> None:
        """Reports the result of a check that `begin` announced."""

    def tried(self, result: Result) -> None:
        """Reports the result of a search step, which `begin` could not announce."""
