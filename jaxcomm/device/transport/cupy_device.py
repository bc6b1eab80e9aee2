"""All that the NCCL transport needs of a GPU: a stream, and memory that is shared with JAX."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.dlpack
import numpy as np

from jaxcomm.device import payloads
from jaxcomm.device.compat import JaxDevice
from jaxcomm.models.problem import Array

Buffer = Any  # a CuPy array

_NOT_READY = 600  # cudaErrorNotReady


class CupyDevice:
    def __init__(self, device: JaxDevice) -> None:
        self._cupy = importlib.import_module("cupy")
        self._jax_device = device
        self._device = self._cupy.cuda.Device(device.local_hardware_id)
        self._device.use()
        self._stream = self._cupy.cuda.Stream(non_blocking=True)
        self.stream: int = self._stream.ptr

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this device current for NCCL, and its stream current for DLPack's ordering."""
        # Leaving `with device` would go back to GPU 0 in a thread that had no device, and create
        # a context there, though it may be another worker's. XLA sets its own device at each call.
        self._device.use()
        with self._stream:
            yield

    def is_idle(self) -> bool:
        """Tells whether the stream is idle. Unlike CuPy's `done`, it raises on a failed one."""
        runtime = self._cupy.cuda.runtime
        self._device.use()
        status: int = runtime.streamQuery(self.stream)
        if status not in (0, _NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return status == 0

    def borrow(self, array: jax.Array) -> Buffer:
        """Returns a CuPy view of JAX's own memory, which must never be written to."""
        with self.current():
            return self._cupy.from_dlpack(array.block_until_ready())

    def copy(self, array: jax.Array) -> Buffer:
        """Queues a copy of the array, behind the JAX program that computes it."""
        with self.current():
            source = self._cupy.from_dlpack(array)
            buffer = self._cupy.empty(source.shape, source.dtype)
            buffer.data.copy_from_device_async(source.data, source.nbytes, self._stream)
        return buffer

    def filled(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        """Returns an array of poison. The card doubles a first few words, which needs no kernel."""
        first = self.upload(payloads.poison((payloads.SMALL_WORDS,), np.dtype(np.uint32)))
        with self.current():
            buffer, source, done = self._cupy.empty(shape, dtype), first.data, 0
            while size := min(done or first.nbytes, buffer.nbytes - done):
                (buffer.data + done).copy_from_device_async(source, size, self._stream)
                source, done = buffer.data, done + size
        return buffer

    def poisoned(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        with self.current():
            return self.poison(self._cupy.empty(shape, dtype))

    def poison(self, buffer: Buffer) -> Buffer:
        """Queues a write that sets all bits, which makes any float a NaN."""
        with self.current():
            buffer.data.memset_async(0xFF, buffer.nbytes, self._stream)
        return buffer

    def free_unused(self) -> None:
        """CuPy keeps freed memory for each stream, where JAX cannot have it."""
        with self.current():
            self._cupy.get_default_memory_pool().free_all_blocks(self._stream)

    def upload(self, values: Array) -> Buffer:
        # A plain copy: filling on the device would make CuPy compile a kernel.
        with self.current():
            return self._cupy.asarray(values)

    def hand_over(self, buffer: Buffer) -> jax.Array:
        with self.current():
            array: jax.Array = jax.device_put(jax.dlpack.from_dlpack(buffer), self._jax_device)
        return array

    def address(self, buffer: Buffer) -> int:
        return int(buffer.data.ptr)
