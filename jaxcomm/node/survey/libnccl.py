"""Finds which NCCL library gets loaded, and with what settings."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxcomm.core.node import Nccl
from jaxcomm.core.text import is_secret

_SONAME = "libnccl.so.2"


def import_binding() -> Any:
    # CuPy would make a folder for kernels in the user's home, though none is ever compiled.
    os.environ.setdefault("CUPY_CACHE_DIR", tempfile.gettempdir())
    return importlib.import_module("cupy.cuda.nccl")


def loaded() -> str | None:
    """Returns the NCCL library that is loaded in this process, as "2.27.7 at /path"."""
    maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = (line.split(maxsplit=5)[-1] for line in maps if "/libnccl.so" in line)
    return next(map(_describe, paths), None)


def nccl_settings(environment: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Returns NCCL's settings, grouped by their source: "the environment", or a file."""
    own_file = environment.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    sources = {"the environment": dict(environment)}
    for file in (own_file, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            text = Path(file).read_text(errors="replace")
            lines = (line.partition("=") for line in text.splitlines())
            sources[file] = {name.strip(): value.strip() for name, equals, value in lines if equals}
    kept = {
        source: {
            name: value
            for name, value in sorted(settings.items())
            if name.startswith(("NCCL_", "TORCH_NCCL_")) and not is_secret(name)
        }
        for source, settings in sources.items()
    }
    return {source: settings for source, settings in kept.items() if settings}


def find(environment: Mapping[str, str]) -> Nccl:
    # Ask CuPy first, since it would use any NCCL library that is already loaded.
    cupy, wheel = _of_cupy(), _wheel()
    # JAX's CUDA plugin prefers the wheel's library, and otherwise asks the system's loader.
    xla = _describe(str(wheel / "lib" / _SONAME)) if wheel else None
    with contextlib.suppress(OSError):
        if xla is None:
            ctypes.CDLL(_SONAME)
            xla = loaded()
    homes = [environment.get(name) for name in ("NCCL_HOME", "CUDA_HOME", "CONDA_PREFIX")]
    folders = [Path(home, "include") for home in (*homes, wheel, "/usr", "/usr/local/cuda") if home]
    folders += [Path(entry) for entry in environment.get("CPATH", "").split(":") if entry]
    header = next((str(f / "nccl.h") for f in folders if os.path.isfile(f / "nccl.h")), None)
    return Nccl(cupy, xla or f"{_SONAME} was not found", header)


def read_configuration() -> None:
    """Makes NCCL copy its nccl.conf files into the C environment, as it does at its first call."""
    wheel = _wheel()
    with contextlib.suppress(OSError):
        library = ctypes.CDLL(str(wheel / "lib" / _SONAME) if wheel else _SONAME)
        library.ncclGroupStart()
        library.ncclGroupEnd()


def _of_cupy() -> str:
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            available = import_binding().available
    except Exception as error:
        return f"CuPy cannot be imported: {type(error).__name__}"
    return (loaded() if available else None) or f"{_SONAME} was not found"


def _wheel() -> Path | None:
    with contextlib.suppress(ImportError):
        spec = importlib.util.find_spec("nvidia.nccl")
        if spec and spec.submodule_search_locations:
            return Path(next(iter(spec.submodule_search_locations)))
    return None


def _describe(path: str) -> str | None:
    code = ctypes.c_int()
    try:
        ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    except (OSError, AttributeError):
        return None
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100} at {path}"
