"""Asks the CUDA driver about its devices. This creates no context on any of them."""

import ctypes
import uuid
from dataclasses import dataclass

_NO_DEVICE = 100


@dataclass(frozen=True)
class CudaView:
    """The devices that the CUDA driver shows to this process."""

    uuids: tuple[str, ...] | None = None  # by ordinal, without "GPU-" or "MIG-"; None on failure
    error: str | None = None
    version: tuple[int, int] | None = None


def cuda_version(number: int) -> tuple[int, int]:
    return (number // 1000, number % 1000 // 10)


def ask_cuda() -> CudaView:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return CudaView()
    version, count = ctypes.c_int(), ctypes.c_int()
    # With a forward-compatibility package this is newer than what NVML reports.
    cuda.cuDriverGetVersion(ctypes.byref(version))
    supported = cuda_version(version.value) if version.value else None
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    # Only the second version tells MIG slices apart; it dates from CUDA 11.4.
    get_uuid = getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid
    uuids = []
    for ordinal in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        status = status or cuda.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device)
        uuids.append(str(uuid.UUID(bytes=raw.raw)))
    if status in (0, _NO_DEVICE):
        return CudaView(tuple(uuids), version=supported)
    name = ctypes.c_char_p()
    cuda.cuGetErrorName(status, ctypes.byref(name))
    error = f"{(name.value or b'error').decode(errors='replace')} ({status})"
    return CudaView(None, error, supported)


def free_and_taken(ordinal: int) -> tuple[int, int]:
    """Returns those bytes of a GPU on which this process has a context. JAX cannot tell them."""
    cuda, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    status = (
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        or cuda.cuCtxPushCurrent_v2(context)
        or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        or cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
        or cuda.cuDevicePrimaryCtxRelease_v2(device)
    )
    if status:
        raise RuntimeError(f"CUDA error {status} when asked for the free memory of GPU {ordinal}")
    return free.value, total.value - free.value
