"""Hides differences between releases of JAX's public API. The submodules cover private API."""

import contextlib
import functools
import importlib
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, PartitionSpec

from jaxcomm.core import platforms
from jaxcomm.core.platforms import Platform

# jax.Device is not a valid annotation in every supported version.
JaxDevice = Any

_unknown_options: set[str] = set()  # of the compiler, in this release


def shard_map(
    function: Callable[..., Any], mesh: Mesh, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """Applies shard_map without replication checks, so that it adds no collective of its own."""
    transform: Any
    if hasattr(jax, "shard_map"):
        transform, unchecked = jax.shard_map, {"check_vma": False}
    else:
        from jax.experimental import shard_map as experimental

        transform, unchecked = experimental.shard_map, {"check_rep": False}
    arguments: dict[str, Any] = {"mesh": mesh, "in_specs": in_specs, "out_specs": out_specs}
    mapped: Callable[..., Any] = transform(function, **arguments, **unchecked)
    return mapped


def platform() -> Platform:
    """Returns the platform of this process's backend. Use it only for how XLA computes."""
    return platforms.named(jax.default_backend())


def limit_gpus(own: Sequence[int | str], others: Sequence[int | str]) -> None:
    """Makes these GPUs, by ordinal or UUID, CUDA's first, and keeps JAX off the others.

    Call it before CUDA starts. JAX 0.11.2 can compile nothing for a GPU unless it uses all those
    before it too. The others stay visible, so that NCCL chooses its paths as in a job.
    """
    first, mask = list(range(len(own))), os.environ.get("CUDA_VISIBLE_DEVICES")
    if list(own) != first:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(
            mask.split(",")[name].strip() if mask and isinstance(name, int) else str(name)
            for name in (*own, *others)
        )
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, first)))


# How hard the CPU backend works on machine code. None of these touches the partitioner.
Effort = Literal["full", "unoptimised", "least"]
_CPU_OPTIONS: dict[Effort, dict[str, Any]] = {
    # Splitting a small program among threads costs more than it saves.
    "full": {"xla_cpu_parallel_codegen_split_count": 1},
    "unoptimised": {"xla_backend_optimization_level": 0},
    "least": {"xla_cpu_use_fusion_emitters": False},
}

_UNTUNED_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def compiled(
    lowered: jax.stages.Lowered,
    effort: Effort = "full",
    tuned: bool = True,
    extra: Mapping[str, Any] | None = None,
) -> jax.stages.Compiled:
    """Compiles `lowered`. `effort` applies only to CPUs, and `tuned` (autotuning) only to GPUs."""
    options: dict[str, Any] = {} if tuned or platform().virtual else dict(_UNTUNED_GPU_OPTIONS)
    for level, own in _CPU_OPTIONS.items() if platform().virtual else ():
        options.update(own)
        if level == effort:
            break
    options = {name: value for name, value in options.items() if name not in _unknown_options}
    try:
        return lowered.compile({**options, **(extra or {})} or None)
    except (RuntimeError, ValueError) as error:
        if not (unknown := {name for name in options if name in str(error)}):
            raise
        _unknown_options.update(unknown)
        return compiled(lowered, effort, tuned, extra)


def quick_jit(
    function: Callable[..., Any], on_cpu: bool, is_hot: bool, **options: Any
) -> Callable[..., Any]:
    """Jits one operation without autotuning. Only if it `is_hot` is a CPU's code optimised."""
    if chosen := _quick_options(on_cpu, is_hot):
        options["compiler_options"] = chosen
    return jax.jit(function, **options)


@functools.cache
def _quick_options(on_cpu: bool, is_hot: bool) -> dict[str, Any]:
    if "compiler_options" not in inspect.signature(jax.jit).parameters:
        return {}
    compiled(jax.jit(lambda: 0).lower(), "least", tuned=False)  # fills _unknown_options
    on_a_cpu = {name: value for own in _CPU_OPTIONS.values() for name, value in own.items()}
    on_a_cpu = _CPU_OPTIONS["full"] if is_hot or not platform().virtual else on_a_cpu
    options = on_a_cpu if on_cpu else _UNTUNED_GPU_OPTIONS if platform().has_cards else {}
    return {name: value for name, value in options.items() if name not in _unknown_options}


def under_mesh(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """Sets the mesh that bare PartitionSpecs refer to."""
    context: Any = jax.set_mesh(mesh) if hasattr(jax, "set_mesh") else mesh
    return context  # type: ignore[no-any-return]


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Unsets any mesh that the caller has set with jax.set_mesh."""
    if not hasattr(jax, "set_mesh"):
        return contextlib.nullcontext()
    return under_mesh(Mesh(np.empty((), object), ()))


def with_explicit_axes(mesh: Mesh) -> Mesh:
    """Returns the mesh with explicit axes, or unchanged in releases that have no such axes."""
    if not hasattr(jax, "set_mesh"):
        return mesh
    types = (jax.sharding.AxisType.Explicit,) * len(mesh.axis_names)
    return Mesh(mesh.devices, mesh.axis_names, axis_types=types)


def with_devices(mesh: Mesh, devices: Any) -> Mesh:
    types = {"axis_types": mesh.axis_types} if hasattr(jax, "set_mesh") else {}
    return Mesh(devices, mesh.axis_names, **types)


def has_explicit_axes(aval: Any) -> bool:
    return bool(getattr(getattr(getattr(aval, "sharding", None), "mesh", None), "explicit_axes", 0))


def partitions(spec: PartitionSpec) -> tuple[Any, ...]:
    return tuple(getattr(spec, "partitions", spec))


def unreduced_axes(spec: PartitionSpec | None) -> frozenset[str]:
    return frozenset(getattr(spec, "unreduced", None) or ())


def unreduced_like(array: Any, value: Any) -> Any:
    """Reverses `reduced`. XLA aborts if a host array is put there, so a product makes it."""
    sharding = getattr(array, "sharding", None)
    if not (names := unreduced_axes(getattr(sharding, "spec", None))) or sharding is None:
        return value
    mesh, jnp = sharding.mesh, jax.numpy
    axes = tuple(axis for axis in mesh.axis_names if axis in names)
    first = np.arange(math.prod(mesh.shape[axis] for axis in axes)) == 0
    with contextlib.nullcontext() if isinstance(value, jax.core.Tracer) else under_mesh(mesh):
        weights = jax.sharding.reshard(jnp.asarray(first, value.dtype), PartitionSpec(axes))
        copies = jnp.broadcast_to(value, (len(first), *value.shape))
        copies = jax.sharding.reshard(copies, PartitionSpec(axes, *partitions(sharding.spec)))
        how = {"precision": "highest", "out_sharding": sharding.spec}
        return jnp.einsum("a,a...->...", weights, copies, **how)


def reduced(array: Any) -> Any:
    """Performs the pending sum of an unreduced array, whose shards cannot be read otherwise."""
    is_typed = hasattr(jax, "typeof") and isinstance(array, jax.Array)
    sharding: Any = jax.typeof(array).sharding if is_typed else None
    if sharding is None or not unreduced_axes(sharding.spec):
        return array
    return jax.sharding.reshard(array, PartitionSpec(*partitions(sharding.spec)))


@contextlib.contextmanager
def without_debug_checks() -> Iterator[None]:
    """Turns off the user's debug checks, which may reject what only the reference does."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def is_ref(value: Any) -> bool:
    return isinstance(value, getattr(jax, "Ref", ()))


def new_ref(value: Any) -> Any:
    return jax.new_ref(jax.numpy.asarray(value))


def with_float64() -> contextlib.AbstractContextManager[Any]:
    home: Any = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    return home.enable_x64(True)  # type: ignore[no-any-return]


def random_bits_depend_on_sharding() -> bool:
    settings: Any = jax.config
    return not getattr(settings, "jax_threefry_partitionable", True)


def settings_that_change_values() -> dict[str, str]:
    """Returns the JAX settings that affect results, as environment variables."""
    names = (
        "threefry_partitionable",
        "default_prng_impl",
        "enable_x64",
        "default_matmul_precision",
    )
    given = {f"JAX_{name.upper()}": getattr(jax.config, f"jax_{name}", None) for name in names}
    return {
        name: str(int(value) if isinstance(value, bool) else value or "")
        for name, value in given.items()
    }


def copy_on_host(array: Any) -> Any:
    """Reads an array of one device through a copy. One that NumPy has read cannot be donated."""
    with without_mesh():
        if jax.__version_info__ < (0, 6):  # there device_put aliases the buffer regardless
            return np.asarray(jax.numpy.copy(array))
        return np.asarray(jax.device_put(array, array.sharding, may_alias=False))


def single_device_sharding(device: Any) -> Any:
    """JAX 0.12.1 deprecates the class in favour of a function."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def serve_copies_on(address: str, port: int) -> None:
    """Lets CPU processes reach each other by device_put. Call it before the backend starts."""
    if "jax_cross_host_transfer_socket_address" in jax.config.values:
        jax.config.update("jax_cross_host_transfer_socket_address", f"{address}:{port}")
        jax.config.update("jax_cross_host_transport_addresses", f"{address}:0")


def copies_between_processes() -> bool:
    is_native = getattr(jax.local_devices()[0].client, "supports_cross_host_transfers", False)
    return bool(is_native or jax.config.values.get("jax_cross_host_transfer_socket_address"))


@contextlib.contextmanager
def with_source_lines() -> Iterator[None]:
    """Has lowering keep the lines of operations, which workers otherwise leave out."""
    name = "jax_traceback_in_locations_limit"
    before = jax.config.values[name]
    jax.config.update(name, before or 10)
    try:
        yield
    finally:
        jax.config.update(name, before)


def serialized(executable: jax.stages.Compiled) -> Any:
    return serialize_executable.serialize(executable)


def deserialized(parts: Any, devices: Sequence[JaxDevice]) -> jax.stages.Compiled:
    load = serialize_executable.deserialize_and_load
    takes_devices = "execution_devices" in inspect.signature(load).parameters
    where = {"execution_devices": devices} if takes_devices else {}
    executable: jax.stages.Compiled = load(*parts, **where)
    return executable


@contextlib.contextmanager
def compilation_cache_in(folder: str) -> Iterator[None]:
    """Turns on JAX's own cache, for programs of any size, and then off again."""
    settings = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": folder,
        "jax_compilation_cache_max_size": -1,
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: jax.config.values[name] for name in settings if name in jax.config.values}

    def take(values: Mapping[str, Any]) -> None:
        for name in before:
            jax.config.update(name, values[name])
        compilation_cache.reset_cache()

    take(settings)
    try:
        yield
    finally:
        take(before)
