"""Runs one program on all devices of a GPU model at once, and waits for each separately."""

import functools
import time
from collections.abc import Callable, Hashable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcomm.checks.programs.load import Load
from jaxcomm.core.task import Devices
from jaxcomm.device import compat
from jaxcomm.device.context import CheckContext
from jaxcomm.device.planted import Strike, largest_shard
from jaxcomm.device.programs import CompiledProgram
from jaxcomm.models.problem import Array

AXIS = "device"
ODD = np.uint32(0x9E3779B1)
_LATE_SECONDS = 1.0


@dataclass(frozen=True)
class Checked:
    """The outcome of a batch of runs of one kind of work on one device."""

    device: int
    runs: int
    wrong: int
    detail: str = ""
    flop: float = 0.0  # set only if the runs measure the device's speed
    seconds: float = 0.0
    physical: bool = False  # no bug in software would look like this
    joint: bool = False  # any device of the task could have caused it


@dataclass(frozen=True)
class Finished:
    """The values that one device returned, and the seconds that it took."""

    values: Array
    seconds: float


class Cards:
    """Devices of one model. Programs without collectives let one be late without the others."""

    def __init__(self, context: CheckContext, devices: Devices) -> None:
        self.context, self.devices = context, devices
        self.mesh = context.mesh(devices, {AXIS: len(devices)})
        self.load = Load()
        self._split = NamedSharding(self.mesh, PartitionSpec(AXIS))
        self._waiters = futures.ThreadPoolExecutor(len(devices))
        self._draws = np.random.default_rng(context.task.seed)

    def seed(self) -> int:
        return int(self._draws.integers(2**32))

    @property
    def cores(self) -> int:
        """Returns the multiprocessors of each card."""
        return int(getattr(self.mesh.devices[0], "core_count", 1))

    def place(self, own: Array) -> jax.Array:
        """Returns a sharded array in which every device holds these values."""
        shape = (len(own) * len(self.devices), *own.shape[1:])
        return jax.make_array_from_callback(shape, self._split, lambda _: own)

    def words(self, *values: int) -> jax.Array:
        return self.place(np.array([value % 2**32 for value in values], np.uint32))

    def compile(
        self, name: str, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> CompiledProgram:
        """Compiles `function` to run on each device's shard. Autotuning would only cost time."""
        mapped = functools.partial(_on_each, function, self.mesh)
        options |= {"optimised": True, "tuned": False}
        return self.context.compile(name, mapped, arguments, self._split, **options)

    def make(self, program: CompiledProgram, *arguments: Any) -> Any:
        """Runs the program and waits for its results, which stay on the devices."""
        self.context.phase(f"run {program.name}", "run", self.devices)
        made = program.executable(*arguments)
        shards = self.shards(jax.tree.leaves(made)[-1])
        self._await(program.name, lambda device: shards[device].block_until_ready())
        return made

    def repeat(
        self, program: CompiledProgram, arguments: tuple[Any, ...], carry: jax.Array, times: int
    ) -> dict[int, Finished]:
        """Queues all runs at once. Each takes the previous run's result as its last argument."""
        strikes = {
            d: self.strike((id(program), times), d, (arguments, carry)) for d in self.devices
        }
        self.context.phase(f"run {program.name}", "run", self.devices)
        start = time.perf_counter()
        for _ in range(times):
            carry = program.executable(*arguments, carry)
        shards = self.shards(carry)

        def finish(device: int) -> Finished:
            with strikes[device].running(start):
                shards[device].block_until_ready()
            seconds = time.perf_counter() - start
            return Finished(np.asarray(strikes[device].after(shards[device])), seconds)

        finished = self._await(program.name, finish)
        self.load.computed(program.name, times, max(each.seconds for each in finished.values()))
        return finished

    def strike(self, operation: Hashable, device: int, arrays: Any) -> Strike:
        faults = self.context.faults
        return faults.strike((operation, device), {device: ()}, lambda: largest_shard(arrays))

    def shards(self, array: jax.Array) -> dict[int, jax.Array]:
        return {self.context.positions[each.device]: each.data for each in array.addressable_shards}

    def _await(self, name: str, finish: Callable[[int], Any]) -> dict[int, Any]:
        """Waits for all devices. The phase names any that are late or raise, for the diagnosis."""
        waits = {device: self._waiters.submit(finish, device) for device in self.devices}
        named = self.devices
        while True:
            futures.wait(waits.values(), _LATE_SECONDS, futures.FIRST_EXCEPTION)
            raised = tuple(d for d, wait in waits.items() if wait.done() and wait.exception())
            late = raised or tuple(d for d, wait in waits.items() if not wait.done())
            if late and late != named:
                self.context.phase(f"run {name}", "run", named := late)
            if raised or not late:
                self.load.work_ended()
                return {device: waits[device].result() for device in raised or self.devices}


def _on_each(function: Callable[..., Any], mesh: Mesh, *arguments: Any) -> Any:
    return compat.shard_map(function, mesh, PartitionSpec(AXIS), PartitionSpec(AXIS))(*arguments)


def missing(runs: int, right: Array) -> int:
    """Counts the wrong runs. Devices count right ones, as a broken one may return zeros."""
    return runs - int(right) if 0 <= int(right) <= runs else 1
