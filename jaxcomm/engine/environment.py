"""The interpreter and the environment of workers: the user's own, with a few changes."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jaxcomm.core.task import EnvOverrides

_DEVICE_COUNT_FLAG = "--xla_force_host_platform_device_count"
_FIXED = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # A cached program proves nothing of this compiler, and may have been built for another GPU.
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    # With source locations in a program, processes that compile it can disagree and hang.
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    # The fork server must have one thread when it forks.
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "JAX_ENABLE_PREEMPTION_SERVICE": "0",  # it would swallow SIGTERM
    "JAX_TRACEBACK_FILTERING": "off",  # the innermost frame tells whose error it is
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Interpreter:
    """A Python interpreter and its environment. It need not have jaxcomm installed."""

    path: str = sys.executable
    prefix: str = sys.prefix
    changes: Mapping[str, str | None] = field(default_factory=dict)  # None unsets a variable
    versions: Mapping[str, str] = field(default_factory=dict)  # of its own JAX, where known
    has_a_gpu_plugin: bool = False
    launcher: tuple[str, ...] = ()  # a command that is to start it

    def environment(self) -> dict[str, str]:
        settings = {**os.environ, **self.changes}
        return {name: value for name, value in settings.items() if value is not None}

    def changed(self, changes: Mapping[str, str | None]) -> "Interpreter":
        return replace(self, changes={**self.changes, **changes})


def for_workers(user: Mapping[str, str], virtual_devices: int, cpu_only: bool) -> dict[str, str]:
    settings = {**user, **_FIXED}
    # XLA's error lines say why it dropped a GPU or refused a launch.
    if settings.get("TF_CPP_MIN_LOG_LEVEL") == "3":
        settings["TF_CPP_MIN_LOG_LEVEL"] = "2"
    return with_virtual_devices(settings, virtual_devices, cpu_only)


def with_virtual_devices(
    user: Mapping[str, str], virtual_devices: int, cpu_only: bool
) -> dict[str, str]:
    environment = dict(user)
    environment.pop("JAX_NUM_CPU_DEVICES", None)
    flags = environment.get("XLA_FLAGS", "").strip()
    if flags and not flags.startswith("--"):
        # XLA reads this as the name of a file of flags. Newer JAX has a setting of its own.
        environment["JAX_NUM_CPU_DEVICES"] = str(virtual_devices)
    else:
        # Of two values for one flag, XLA takes the last.
        environment["XLA_FLAGS"] = f"{flags} {_DEVICE_COUNT_FLAG}={virtual_devices}".strip()
    if cpu_only:
        environment["JAX_PLATFORMS"] = "cpu"
        environment.pop("JAX_PLATFORM_NAME", None)
    return environment


def for_a_target(user: Mapping[str, str], cpu_only: bool) -> dict[str, str]:
    """Lets JAX's CUDA plugin load and compile without a driver, and XLA log its warnings."""
    settings = {**user, "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "TF_CPP_MIN_LOG_LEVEL": "1"}
    # For a script that compiles for GPUs itself. Without a leading dash, the flags name a file.
    if cpu_only and (flags := user.get("XLA_FLAGS", "").strip())[:1] in ("", "-"):
        settings["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {flags}".strip()
    return settings


def for_large_arrays() -> dict[str, str]:
    """Makes glibc release what XLA's threads have freed. Huge pages make reallocating cheap."""
    return {
        "MALLOC_ARENA_MAX": str(usable_cores()),
        "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    }


def of_this_process() -> dict[str, str]:
    """Returns an environment in which another Python imports the same libraries as this one."""
    path = [sysconfig.get_path("stdlib"), *(os.path.abspath(str(entry)) for entry in sys.path)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


def sets_virtual_devices(user: Mapping[str, str]) -> bool:
    return "JAX_NUM_CPU_DEVICES" in user or _DEVICE_COUNT_FLAG in user.get("XLA_FLAGS", "")


def with_fewer_devices(user: Mapping[str, str], devices: int) -> dict[str, str]:
    """Leaves the first GPUs of the user's mask, and replaces their number of virtual devices."""
    mask = user.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(devices))))
    masked = {**user, "CUDA_VISIBLE_DEVICES": ",".join(mask.split(",")[:devices])}
    return with_virtual_devices(masked, devices, False) if sets_virtual_devices(user) else masked


def for_experiment(changes: EnvOverrides, workers: Mapping[str, str]) -> EnvOverrides:
    """Adapts an experiment's changes so that workers keep their device count in XLA_FLAGS."""
    own_flag = workers.get("XLA_FLAGS", "").rpartition(" ")[2]
    return tuple(
        (name, f"{value or ''} {own_flag}".strip() if name == "XLA_FLAGS" else value)
        for name, value in changes
    )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
