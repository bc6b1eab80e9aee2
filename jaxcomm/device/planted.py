"""Planted faults, acting on the data and on the process of a real worker."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomm.core.faults import VALUE_KINDS, Fault, FaultActed
from jaxcomm.device import payloads
from jaxcomm.device.compat import JaxDevice
from jaxcomm.device.supervisor_link import Emit
from jaxcomm.models.problem import Array

# For each device in an operation, the devices that it receives data from.
Senders = Mapping[int, Collection[int]]

_SLOWDOWN = 12
_FIRST_RUN_SECONDS = 0.001
_LONGEST_DELAY = 1.0  # so that a slow part does not read as a hung one
SCALE_ERROR = 1e-4


class Stopwatch:
    seconds = 0.0


class PlantedFaults:
    """The faults present in one task. Without any, every method leaves things as they are."""

    def __init__(
        self, faults: Iterable[Fault], positions: Mapping[JaxDevice, int], seed: int, emit: Emit
    ) -> None:
        self._faults = [fault for fault in faults if fault.is_present(os.environ)]
        self._positions, self._emit = positions, emit
        self._rng = np.random.default_rng(seed)
        self._quickest: dict[Hashable, float] = {}
        self._previous: dict[Hashable, Array] = {}

    def disturb(self, senders: Senders) -> None:
        """Hangs or aborts the process in an operation that uses a faulty part."""
        if self._hit(("crash",), senders):
            os.abort()
        while self._hit(("hang",), senders):
            time.sleep(3600)  # until the supervisor's time-out ends the process

    @contextlib.contextmanager
    def acting_on(self, operation: Hashable, senders: Senders) -> Iterator[Stopwatch]:
        """Surrounds an operation, and times it along with any planted slowness."""
        self.disturb(senders)
        is_slow, watch = self._hit(("slow",), senders), Stopwatch()
        start = time.perf_counter()
        yield watch
        if is_slow:
            # The quickest run is the measure. Others include connecting, or a peer's own delay.
            took, before = time.perf_counter() - start, self._quickest.get(operation)
            self._quickest[operation] = min(took, before or took)
            measure = min(took, before or _FIRST_RUN_SECONDS)
            time.sleep(min(measure * (_SLOWDOWN - 1), _LONGEST_DELAY))
        watch.seconds = time.perf_counter() - start

    def damage(self, operation: str, results: Any, senders: Senders) -> Any:
        """Alters the share of a faulty device, and what arrives over a faulty link."""

        def altered(leaf: str, device: int, values: Array) -> Array:
            buffer = (operation, leaf, device, values.shape)
            previous = self._previous.get(buffer, payloads.poison(values.shape, values.dtype))
            self._previous[buffer] = values
            for fault in self._at(device, VALUE_KINDS, senders):
                values = damage_values(fault.kind, values, previous, self._rng)
            return values

        return self._rebuild(results, self._hit(VALUE_KINDS, senders), altered)

    def drop_contributions(self, operands: Any, senders: Senders) -> Any:
        """Zeroes a faulty part's share of each split operand, before a reduction."""
        hit = self._hit(("drop-reduce",), senders)
        return self._rebuild(operands, hit, lambda _, __, v: np.zeros_like(v), only_split=True)

    def drop_addends(self, arrays: Any, senders: Senders) -> Any:
        """The same, for ranks that each bring an array of their own."""
        hit = self._hit(("drop-reduce",), senders)
        return self._rebuild(arrays, hit, lambda _, __, values: np.zeros_like(values))

    def _at(self, device: int, kinds: Collection[str], senders: Senders) -> list[Fault]:
        return [
            fault
            for fault in self._faults
            if fault.kind in kinds
            and device in fault.target
            and {device, *senders[device]} >= set(fault.target)
        ]

    def _hit(self, kinds: Collection[str], senders: Senders) -> set[int]:
        """The devices on which faults of these kinds are about to act."""
        acting = {device: self._at(device, kinds, senders) for device in senders}
        for fault in {fault for faults in acting.values() for fault in faults}:
            self._emit(FaultActed(str(fault)))
        return {device for device, faults in acting.items() if faults}

    def _rebuild(
        self,
        tree: Any,
        devices: set[int],
        change: Callable[[str, int, Array], Array],
        only_split: bool = False,
    ) -> Any:
        def rebuilt(path: Any, array: jax.Array) -> jax.Array:
            if only_split and array.is_fully_replicated:
                return array
            buffers = []
            for shard in array.addressable_shards:
                buffer, device = shard.data, self._positions[shard.device]
                if device in devices:
                    values = change(jax.tree_util.keystr(path), device, np.asarray(buffer))
                    buffer = jax.device_put(values, shard.device)
                buffers.append(buffer)
            return jax.make_array_from_single_device_arrays(array.shape, array.sharding, buffers)

        return jax.tree_util.tree_map_with_path(rebuilt, tree) if devices else tree


def flip_bit(values: Array, rng: np.random.Generator, bit: int | None = None) -> Array:
    words = values.copy().reshape(-1).view(np.uint32)
    # Flipping the sign of a zero would change no value.
    candidates = np.flatnonzero(words << 1)
    element = rng.choice(candidates) if candidates.size else 0
    words[element] ^= np.uint32(1 << (int(rng.integers(32)) if bit is None else bit))
    return _like(values, words)


def put_nan(values: Array, rng: np.random.Generator) -> Array:
    floats = _floats(values).copy()
    floats[rng.integers(floats.size)] = np.nan
    return _like(values, floats)


def swap_halves(values: Array) -> Array:
    return _like(values, np.roll(values.reshape(-1), values.size // 2))


@np.errstate(all="ignore")
def scale(values: Array, error: float = SCALE_ERROR) -> Array:
    return _like(values, _floats(values) * np.float32(1 + error))


@np.errstate(all="ignore")
def round_to_bfloat16(values: Array) -> Array:
    return _like(values, _floats(values).astype(jnp.bfloat16).astype(np.float32))


def damage_values(kind: str, values: Array, previous: Array, rng: np.random.Generator) -> Array:
    """`previous` is what the same buffer held one round earlier."""
    match kind:
        case "bitflip":
            return flip_bit(values, rng)
        case "zeros":
            return np.zeros_like(values)
        case "stale":
            return previous
        case "swap":
            return swap_halves(values)
        case "nan":
            return put_nan(values, rng)
        case "scale":
            return scale(values)
        case "bf16":
            return round_to_bfloat16(values)
    raise ValueError(f"{kind} does not change values")


def _floats(values: Array) -> Array:
    return values.reshape(-1).view(np.float32)


def _like(values: Array, flat: Array) -> Array:
    return flat.view(values.dtype).reshape(values.shape)
