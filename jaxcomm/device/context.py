"""How a check uses its devices. Every step is announced to the supervisor before it can block."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcomm.core import catalog
from jaxcomm.core.events import Comparison, Facts, Method, Mismatch, Note, Phase, PhaseKind
from jaxcomm.core.task import Devices, Task
from jaxcomm.core.wire import FromWorker
from jaxcomm.device import compat, oracles, payloads, programs, proof, shards, sketch
from jaxcomm.device.backend import WorkerDevices
from jaxcomm.device.planted import PlantedFaults, Senders, Strike, largest_shard
from jaxcomm.device.programs import CompiledProgram
from jaxcomm.device.shards import HostShard, ShardsByLeaf, joined
from jaxcomm.engine.worker.channel import Supervisor
from jaxcomm.node.survey.cuda import free_and_taken

_OVERLAP = {"xla_gpu_enable_latency_hiding_scheduler": True}
_ELEMENTS_WORTH_A_KERNEL = 1 << 20
_programs = programs.Recent()


class CheckContext:
    """A check's access to its devices in one worker. Planted faults act on all that it runs."""

    def __init__(
        self,
        machine: WorkerDevices,
        task: Task,
        supervisor: Supervisor,
        rank: int = 0,
        cache: str = "",
    ) -> None:
        self.task = task
        self.platform = machine.platform
        self._tunes = task.level == "full" or catalog.BY_ID[task.check].always_tuned
        # An experiment always compiles, so that it can tell the compiler from a card.
        self._cache = cache if task.purpose == "check" else ""
        self._supervisor = supervisor
        self._phase = Phase("start the check", "host")
        self._described: set[Hashable] = set()
        self._have_run: set[int] = set()
        self.devices = dict(machine.devices)
        for group, of_process in zip(task.groups, machine.world, strict=False):
            self.devices.update({position: of_process[position] for position in group})
        self.positions = {device: position for position, device in self.devices.items()}
        # The devices of the task that each process drives, and those of this one.
        self.processes = task.groups if catalog.between(task) else (task.devices,)
        self.own = frozenset(self.processes[rank])
        self.faults = PlantedFaults(machine.faults, self.positions, task.seed, self.emit)

    @property
    def thorough(self) -> bool:
        """Tells whether to judge every train step by calibration as well as exactly."""
        return self.task.level == "full" or not self.platform.virtual

    def emit(self, event: FromWorker) -> None:
        """Wrong values say how much memory was taken, as a bad cell may be anywhere in it.

        Between processes right values say so too, as the bad cell may be the sender's.
        """
        on_cards, is_shared = self.platform.has_cards, len(self.processes) > 1
        if isinstance(event, Comparison) and on_cards and (event.mismatches or is_shared):
            ordinals = [self.devices[device].local_hardware_id for device in self.own]
            with contextlib.suppress(RuntimeError):  # a card that has failed since cannot tell
                event = replace(event, taken=max(free_and_taken(each)[1] for each in ordinals))
        self._supervisor.emit(event)

    def phase(self, name: str, kind: PhaseKind, devices: Devices = ()) -> None:
        self._phase = Phase(name, kind, devices)
        self.emit(self._phase)

    @contextlib.contextmanager
    def aside(self, name: str, kind: PhaseKind) -> Iterator[None]:
        """Enters a phase, and afterwards the one before it again."""
        before = self._phase
        self.phase(name, kind)
        yield
        self.phase(before.name, before.kind, before.devices)

    def gather(self, purpose: str, text: str) -> tuple[str, ...]:
        """Exchanges texts with the task's other processes, through the supervisor."""
        self.phase(f"wait for the other ranks, to {purpose}", "wait")
        return self._supervisor.gather(text)

    def note(self, key: str, value: Any) -> None:
        self.emit(Note(key, value))

    def mesh(self, devices: Devices, axes: Mapping[str, int]) -> Mesh:
        grid = np.array([self.devices[position] for position in devices])
        return Mesh(grid.reshape(tuple(axes.values())), tuple(axes))

    def alone(self, device: int) -> NamedSharding:
        return NamedSharding(self.mesh((device,), {"device": 1}), PartitionSpec())

    def devices_of(self, shardings: Any) -> Devices:
        first = jax.tree.leaves(shardings)[0]
        devices = first.mesh.devices.flat if isinstance(first, NamedSharding) else first.device_set
        return tuple(self.positions[device] for device in devices)

    def place(self, what: str, tree: Any, shardings: Any) -> Any:
        """Copies NumPy arrays from the host to devices."""
        self.phase(f"upload {what}", "run", self.devices_of(shardings))
        if all(sharding.is_fully_addressable for sharding in jax.tree.leaves(shardings)):
            return jax.block_until_ready(jax.device_put(tree, shardings))
        # device_put would first compare the processes' arrays, in a collective of its own.
        return jax.block_until_ready(jax.tree.map(_own_part, tree, shardings))

    def place_by_device(self, what: str, make: Callable[[int], Any], by_rows: NamedSharding) -> Any:
        """Builds row n with `make(n)` and uploads it to the nth device, one row at a time."""
        devices, rows = self.devices_of(by_rows), []
        for number, device in enumerate(devices):
            self.phase(f"make {what}", "host")
            row = make(number)
            self.phase(f"upload {what}", "run", devices)
            rows.append(jax.block_until_ready(jax.device_put(row, self.devices[device])))
            del row

        def joined(*parts: jax.Array) -> jax.Array:
            shape = (len(parts), *parts[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, by_rows, list(parts))

        return jax.tree.map(joined, *rows)

    def poisoned(self, likes: Mapping[str, tuple[Any, Any]], sharding: NamedSharding) -> Any:
        """Returns arrays of these shapes and types. Devices fill large ones themselves."""
        size = sum(math.prod(sharding.shard_shape(shape)) for shape, _ in likes.values())
        if size < _ELEMENTS_WORTH_A_KERNEL:
            arrays = {name: payloads.poison(*like) for name, like in likes.items()}
            return self.place("poison", arrays, sharding)
        fill = functools.partial(payloads.poison_on_device, dict(likes))
        program = self.compile("poison", fill, (), dict.fromkeys(likes, sharding))
        self.phase("fill arrays with poison", "run", program.devices)
        return jax.block_until_ready(program.executable())

    def compile(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        out_shardings: Any,
        needs: Iterable[Collection[str]] = (),
        donate: tuple[int, ...] = (),
        optimised: bool = False,
        tuned: bool = True,
        overlapped: bool = False,
    ) -> CompiledProgram:
        """Compiles `function` for arguments sharded like these, and checks its collectives.

        A worker caches its programs. Unless the run is thorough, only an `optimised` program gets
        the machine code that a job would. Unless `tuned`, matmuls go straight to the GPU's library
        without autotuning; at the quick level, only `always_tuned` checks are ever tuned.
        If `overlapped`, a GPU runs its collectives beside the work that does not need them.
        """
        devices = self.devices_of(out_shardings)
        tuned &= self._tunes and not self.platform.virtual  # CPUs do no autotuning
        effort: compat.Effort = "full" if optimised or self.thorough else "least"
        how = (name, effort, tuned, donate, overlapped)
        key = (*how, programs.program_key(function, arguments, out_shardings))

        def build() -> CompiledProgram:
            saved = programs.Saved.of(self._cache, key, [self.devices[d] for d in devices])
            if saved:
                self.phase(f"load {name}", "compile", devices)
                if kept := saved.read():
                    return CompiledProgram(name, devices, kept[0], out_shardings, *kept[1:], True)
            self.phase(f"trace {name}", "trace", devices)
            lowered = jax.jit(
                function,
                in_shardings=jax.tree.map(lambda array: array.sharding, arguments),
                out_shardings=out_shardings,
                donate_argnums=donate,
                keep_unused=True,
            ).lower(*arguments)
            self.phase(f"compile {name}", "compile", devices)
            executable = compat.compiled(lowered, effort, tuned, _OVERLAP if overlapped else None)
            found = proof.collectives_in(executable.as_text() if devices[1:] else None)
            scratch = proof.scratch_bytes(executable)
            program = CompiledProgram(name, devices, executable, out_shardings, found, scratch)
            if saved:
                saved.write(program)
            return program

        program = _programs.find(key, build, may_be_saved=bool(self._cache))
        if program.is_saved:
            self.emit(Facts(from_the_cache=True))
        if len(devices) > 1 and key not in self._described:  # a burn asks again and again
            self._described.add(key)
            self.emit(proof.facts_of(name, program.collectives, program.scratch_bytes))
            proof.require_collectives(name, program.collectives, needs)
        return program

    def run(self, program: CompiledProgram, *arguments: Any, senders: Devices = ()) -> Any:
        """Runs the program and waits for it, as queuing programs can deadlock virtual devices.

        `senders` are the devices from which arguments may still be on their way.
        """
        strike, arguments = self._strike(program, arguments)
        # On GPUs, a program's first collective also creates its communicator.
        kind: PhaseKind = "run"
        if program.collectives and self.platform.uses_nccl and id(program) not in self._have_run:
            kind = "connect"
        self._have_run.add(id(program))
        self.phase(f"run {program.name}", kind, senders + program.devices)
        with strike.running():
            results = jax.block_until_ready(program.executable(*arguments))
        proof.require_placement(program.name, results, program.out_shardings)
        return strike.after(results)

    def launch(self, program: CompiledProgram, operands: Any, arrived: Any) -> tuple[Any, Any]:
        """Queues a program that returns its results and what it saw of the data that `arrived`.

        Planted faults spare that data, which is a link's affair. Only virtual devices are awaited.
        """
        strike, operands = self._strike(program, operands)
        with strike.running():
            results, seen = program.executable(operands, arrived)
            if self.platform.virtual:
                jax.block_until_ready(results)
        return strike.after(results), seen

    def _strike(self, program: CompiledProgram, arguments: Any) -> tuple[Strike, Any]:
        sources = dict.fromkeys(program.devices, program.devices if program.collectives else ())
        strike = self.faults.strike(program.name, sources, lambda: largest_shard(arguments))
        if not program.collectives:
            return strike, arguments
        reduces = bool(program.collectives & proof.REDUCTIONS)
        return strike, strike.before_collectives(arguments, reduces)

    def run_eagerly(self, what: str, operations: Callable[[], Any], device: int) -> Any:
        """Runs operations outside jit. Dispatch compiles them, so only the wait is a run phase."""
        self.phase(f"dispatch {what}", "trace", (device,))
        with jax.default_device(self.devices[device]):
            results = operations()
        strike = self.faults.strike(what, {device: ()}, lambda: largest_shard(results))
        self.phase(f"run {what}", "run", (device,))
        with strike.running():
            jax.block_until_ready(results)
        return strike.after(results)

    def copy(self, what: str, array: Any, target: NamedSharding, wait: bool = True) -> jax.Array:
        """Copies an array with jax.device_put, from the host or from other devices."""
        sources = self.devices_of(array.sharding) if isinstance(array, jax.Array) else ()
        senders = {**dict.fromkeys(sources, ()), **self._senders(array, target)}
        strike = self.faults.strike(what, senders, lambda: largest_shard(array))
        self.phase(f"copy {what}", "run", sources + self.devices_of(target))
        with strike.running():
            copied = jax.device_put(array, target)
            if wait:
                copied.block_until_ready()
        proof.require_placement(what, {"copy": copied}, {"copy": target})
        arrived: jax.Array = strike.after(copied)
        return arrived

    def read(self, what: str, results: Any) -> ShardsByLeaf:
        self.phase(f"read {what}", "run", self.devices_of(jax.tree.leaves(results)[0].sharding))
        held = shards.read(results, self.positions)
        self.phase(f"judge {what}", "host")
        return held

    def read_by_device(self, what: str, results: Any) -> Iterator[ShardsByLeaf]:
        """Yields each device's shards in mesh order, then deletes them to free host memory."""
        arrays = shards.named_leaves(results)
        devices = self.devices_of(jax.tree.leaves(results)[0].sharding)
        held = {
            name: {self.positions[shard.device]: shard for shard in array.addressable_shards}
            for name, array in arrays.items()
        }
        for device in devices:
            self.phase(f"read {what}", "run", devices)
            own = {name: by_device[device] for name, by_device in held.items()}
            got = {
                name: [HostShard(device, s.index, np.asarray(s.data))] for name, s in own.items()
            }
            self.phase(f"judge {what}", "host")
            yield got
            for shard in own.values():
                shard.data.delete()

    def record(
        self, what: str, method: Method, devices: Devices, mismatches: tuple[Mismatch, ...]
    ) -> bool:
        """Reports a comparison, and returns whether it found everything right."""
        self.emit(Comparison(what, method, devices, mismatches))
        return not mismatches

    def record_calibrated(
        self, what: str, devices: Devices, got: ShardsByLeaf, want: oracles.Expected, bound: float
    ) -> float:
        """Reports a calibrated comparison, and returns the error that it measured."""
        error = oracles.relative_error(got, want)
        mismatches = () if error <= bound else oracles.within(got, want, bound)
        finite = error if math.isfinite(error) else None
        digest = shards.digest_of(got)
        self.emit(Comparison(what, "calibrated", devices, mismatches, finite, bound, digest))
        for name, parts in got.items():
            values, noise = joined(parts), bound * np.abs(want[name]).max()
            self.emit(sketch.kept(f"{what}: {name}", values, noise))
        return error

    def _senders(self, array: Any, target: NamedSharding) -> Senders:
        held = array.addressable_shards if isinstance(array, jax.Array) else ()
        return {
            self.positions[device]: [
                self.positions[shard.device]
                for shard in held
                if _overlap(shard.index, index, array.shape)
            ]
            for device, index in target.addressable_devices_indices_map(array.shape).items()
        }


def _own_part(array: Any, sharding: NamedSharding) -> jax.Array:
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _overlap(first: Any, second: Any, shape: tuple[int, ...]) -> bool:
    spans = [(a.indices(n), b.indices(n)) for a, b, n in zip(first, second, shape, strict=True)]
    return all(a[0] < b[1] and b[0] < a[1] for a, b in spans)
