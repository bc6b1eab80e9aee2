"""Takes real CuPy through what the transport needs of it. Run it on two emulated GPUs."""

import cupy
import jax
import numpy as np
from cupy.cuda import nccl

values = np.arange(1000, dtype=np.float32)
devices = jax.local_devices()
streams, sources, targets = [], [], []
for device in devices:
    with cupy.cuda.Device(device.local_hardware_id):
        streams.append(cupy.cuda.Stream(non_blocking=True))
        with streams[-1]:
            own = jax.device_put(values, device)
            sources.append(cupy.from_dlpack(own))
            assert sources[-1].data.ptr == own.unsafe_buffer_pointer(), "JAX to CuPy made a copy"
            targets.append(cupy.asarray(-values))
            np.testing.assert_array_equal(targets[-1].get(), -values)

unique_id, communicators = nccl.get_unique_id(), []
nccl.groupStart()
for rank, device in enumerate(devices):
    with cupy.cuda.Device(device.local_hardware_id):
        communicators.append(nccl.NcclCommunicator(len(devices), unique_id, rank))
nccl.groupEnd()

nccl.groupStart()
for own, source, target, stream in zip(communicators, sources, targets, streams, strict=True):
    own.allReduce(
        source.data.ptr, target.data.ptr, values.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
    )
nccl.groupEnd()

for device, target, stream in zip(devices, targets, streams, strict=True):
    with target.device, stream:
        result = jax.dlpack.from_dlpack(target)
    assert result.devices() == {device}
    assert result.unsafe_buffer_pointer() == target.data.ptr, "CuPy to JAX made a copy"
    np.testing.assert_array_equal(result, len(devices) * values)
print(f"CuPy {cupy.__version__} works with JAX {jax.__version__} on {len(devices)} GPUs")
