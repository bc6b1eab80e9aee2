"""The options of a run of checks, validated before any work starts."""

import math
import re
import shlex
import typing
from dataclasses import astuple, dataclass, replace
from typing import Literal

from jaxcomm.core import catalog, orders
from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.errors import UsageError
from jaxcomm.core.faults import Fault
from jaxcomm.core.task import Level, Timing
from jaxcomm.core.values import KEPT_STEPS
from jaxcomm.core.verdict import require_allowance

MAX_VIRTUAL_DEVICES = 256
Launcher = Literal["local", "ray", "slurm", "mpi", "env"]
_SHORT_BURN = 120.0  # seconds, in a rerun of a run that had no burn


@dataclass(frozen=True)
class Options:
    level: Level = "quick"
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    platform: Literal["auto", "cpu", "gpu"] = "auto"
    devices: int = 8
    expect_gpus: int | None = None
    timeout: float = 20.0
    deadline: float | None = None
    seed: int = 0
    strict: bool = False
    allow: tuple[str, ...] = ()
    inject: tuple[Fault, ...] = ()
    diagnose: bool = True
    keeps_values: bool = True  # for verify; measuring their noise is costly
    kept_steps: int = KEPT_STEPS  # of each program of a user's command
    target: str = ""  # a GPU to compile for
    measures: bool = False  # the cost of programs, and what they use
    judges: bool = True  # otherwise programs are only measured
    soak: float | None = None  # seconds
    logs: str | None = None
    cache: str | None = None  # a folder for compiled programs
    timing: Timing | None = None  # given for jaxcomm bandwidth
    burn: float | None = None  # seconds, for jaxcomm burn
    min_busbw: float | None = None  # GB/s
    min_tflops: str | None = None  # a floor, or one for each model
    accept: bool = False  # it runs the checks, the timed ones and the burn in turn
    expect: tuple[str, ...] = ()  # orders, of which a node must meet one
    launcher: Launcher = "local"
    hosts: tuple[str, ...] = ()
    interface: str | None = None
    ray_address: str | None = None
    launcher_args: tuple[str, ...] = ()
    coordinator: str | None = None
    nodes: int | None = None
    node_rank: int | None = None

    def __post_init__(self) -> None:
        _require_choice("--level", self.level, ("quick", "full"))
        _require_choice("--platform", self.platform, ("auto", "cpu", "gpu"))
        _require_whole("--devices", self.devices, 1, MAX_VIRTUAL_DEVICES)
        _require_whole("--seed", self.seed, 0, 2**63 - 1)
        _require_seconds("--timeout", self.timeout)
        if self.deadline is not None:
            _require_seconds("--deadline", self.deadline)
        if self.soak is not None:
            _require_seconds("--soak", self.soak)
        if self.burn is not None:
            _require_seconds("the duration", self.burn)
        if self.min_busbw is not None and not 0 < self.min_busbw < math.inf:
            raise UsageError(f"--min-busbw must be a positive number, not {self.min_busbw:g}")
        if self.min_tflops is not None:
            orders.floors_of(self.min_tflops)
        for order in self.expect:
            orders.items_of(order)
        if self.expect_gpus is not None:
            _require_whole("--expect-gpus", self.expect_gpus, 0, 1_000_000)
        if self.cpu_only and self.expect_gpus:
            raise UsageError("--expect-gpus cannot be met with --platform cpu")
        for fault in self.inject if self.cpu_only and self.launcher == "local" else ():
            fault.require_target(self.devices)
        for allowance in self.allow:
            require_allowance(allowance)
        self._require_fit_launcher()

    def _require_fit_launcher(self) -> None:
        _require_choice("--launcher", self.launcher, typing.get_args(Launcher))
        for flag, given, launchers in (
            ("--hosts", self.hosts, ("ray", "slurm", "mpi", "env")),
            ("--interface", self.interface, ("ray", "slurm", "mpi", "env")),
            ("--launcher-arg", self.launcher_args, ("slurm", "mpi")),
            ("--ray-address", self.ray_address, ("ray",)),
            ("--coordinator", self.coordinator, ("env",)),
            ("--nodes", self.nodes is not None, ("env",)),
            ("--node-rank", self.node_rank is not None, ("env",)),
        ):
            if given and self.launcher not in launchers:
                raise UsageError(f"{flag} needs --launcher {' or '.join(launchers)}")
        if odd := [host for host in self.hosts if not re.fullmatch(r"\w[\w.@-]*", host)]:
            raise UsageError(f"--hosts takes names with commas between them, not {odd[0]!r}")

    @property
    def cpu_only(self) -> bool:
        return self.platform == "cpu"

    @property
    def command(self) -> str:
        if self.accept:
            return "accept"
        return "bandwidth" if self.timing else "burn" if self.burn else "check"

    def invocation(self, command: str | None = None, **asked: typing.Any) -> Invocation:
        """Describes a run with these options that starts now. `command` defaults to their own."""
        if command is None:
            asked = {"level": self.level, "seed": self.seed, "ordered": self.expect}
        asked |= {"strict": self.strict, "allow": self.allow}
        return Invocation.now(
            command or self.command, planted=tuple(map(str, self.inject)), **asked
        )

    def for_one_node(self) -> "Options":
        """Returns the options for one node. The supervisor keeps the deadline and the verdict."""
        shared = ("hosts", "interface", "ray_address", "launcher", "launcher_args", "coordinator")
        kept = ("nodes", "node_rank", "min_busbw", "strict", "deadline", "inject")
        return replace(self, **{name: getattr(Options, name) for name in (*shared, *kept)})

    def rerun_command(self, check: str, seed: int) -> str:
        """Returns the command line that repeats one check under the same conditions."""
        return self._of_its_own_command(check)._command_line(check, seed)

    def _of_its_own_command(self, check: str) -> "Options":
        """Returns the options of the command that offers this check."""
        row, plain = catalog.BY_ID.get(check), replace(self, accept=False, expect=())
        if any(len(orders.items_of(order)) > 1 for order in self.expect):
            plain = replace(plain, allow=(*self.allow, "mixed-gpu-models"))
        plain = plain if check == catalog.BURN_SPEED else replace(plain, min_tflops=None)
        if row in catalog.BURN:
            burn = self.burn or _SHORT_BURN
            return replace(plain, burn=burn, level="quick", timing=None, min_busbw=None)
        plain = replace(plain, burn=None)
        if row and row in (*catalog.TIMED, *catalog.TIMED_ACROSS_NODES):
            return replace(
                plain, level="quick", min_busbw=None if row.moves_only else self.min_busbw
            )
        return replace(plain, timing=None, min_busbw=None)

    def _command_line(self, check: str, seed: int) -> str:
        words = ["jaxcomm", self.command, *([f"{self.burn:g}s"] if self.burn else [])]
        words += ["--only", check, *self.flags("min_busbw", "min_tflops")]
        for flag, value, usual in zip(
            "befnw", astuple(self.timing or Timing()), astuple(Timing()), strict=True
        ):
            words += [f"-{flag}", str(value)] if value != usual else []
        names = ("level", "platform", "devices", "expect_gpus", "timeout", "seed")
        words += replace(self, seed=seed).flags(*names)
        words += self.flags("launcher", "interface", "ray_address", "coordinator", "nodes")
        words += ["--hosts", ",".join(self.hosts)] if self.hosts else []
        words += [f"--launcher-arg={word}" for word in self.launcher_args]
        return shlex.join([*words, *self.flags("allow", "inject")])

    def flags(self, *names: str) -> list[str]:
        """Returns command-line arguments for those of these options that are not at default."""
        words = []
        for name in names:
            if (given := getattr(self, name)) != getattr(Options, name):
                for value in given if isinstance(given, tuple) else [given]:
                    text = f"{value:g}" if isinstance(value, float) else str(value)
                    words += [f"--{name.replace('_', '-')}", text]
        return words


def _require_choice(flag: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{flag} must be one of {', '.join(choices)}, not {value!r}")


def _require_whole(flag: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise UsageError(f"{flag} must be a whole number from {least} to {most}, not {value!r}")


def _require_seconds(flag: str, value: object) -> None:
    if not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise UsageError(f"{flag} must be a positive number of seconds, not {value!r}")
