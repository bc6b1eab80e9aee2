"""Keeps compiled programs: in this worker, among cards of one model, and from run to run."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import pickle
import stat
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxcomm.core.errors import optional
from jaxcomm.core.task import Devices
from jaxcomm.device import compat
from jaxcomm.device.compat import JaxDevice
from jaxcomm.engine import cache

_MOST_KEPT = 128
_SEAL_BYTES = 32


@dataclass(frozen=True)
class CompiledProgram:
    name: str
    devices: Devices
    executable: jax.stages.Compiled
    out_shardings: Any
    collectives: frozenset[str]
    scratch_bytes: int = 0
    is_saved: bool = False  # an earlier run compiled it


class Recent(dict[Hashable, CompiledProgram]):
    """The programs of this worker, the least recently used first."""

    def find(
        self, key: Hashable, build: Callable[[], CompiledProgram], may_be_saved: bool
    ) -> CompiledProgram:
        program = self.pop(key, None)
        if program is None or (program.is_saved and not may_be_saved):
            program = build()
        self[key] = program
        if len(self) > _MOST_KEPT:
            del self[next(iter(self))]
        return program


@dataclass(frozen=True)
class Saved:
    """A program's file under --cache. One that is damaged, or another's, is written anew."""

    path: Path
    devices: Sequence[JaxDevice]

    @classmethod
    def of(cls, folder: str, key: Hashable, devices: Sequence[JaxDevice]) -> "Saved | None":
        """Returns None for a program that cannot be saved.

        The processes of a program must all compile it, or none. JAX binds a loaded program to the
        model of the process's first card, so it would refuse to run on another.
        """
        if not folder:
            return None
        local = jax.local_devices()
        text = _as_text((key, [(x.id, x.device_kind) for x in devices]))
        alike = {each for each in local if each.device_kind == local[0].device_kind}
        if " at 0x" in text or not set(devices) <= alike:
            return None
        return cls(Path(folder, hashlib.sha256(text.encode()).hexdigest()), devices)

    def read(self) -> tuple[jax.stages.Compiled, frozenset[str], int] | None:
        with optional(), contextlib.suppress(OSError):
            found = self.path.lstat()
            if not (stat.S_ISREG(found.st_mode) and cache.is_private(found)):
                return None
            data = self.path.read_bytes()
            if data[:_SEAL_BYTES] == self._seal(data[_SEAL_BYTES:]):
                serialized, collectives, scratch = pickle.loads(data[_SEAL_BYTES:])
                return compat.deserialized(serialized, self.devices), collectives, scratch
        return None

    def write(self, program: CompiledProgram) -> None:
        draft = self.path.with_suffix(f".{os.urandom(6).hex()}")
        with optional(), contextlib.suppress(OSError):  # a full disk costs only time
            serialized = compat.serialized(program.executable)
            data = pickle.dumps((serialized, program.collectives, program.scratch_bytes))
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(self._seal(data) + data)
            draft.replace(self.path)
        with contextlib.suppress(OSError):
            draft.unlink()

    def _seal(self, data: bytes) -> bytes:
        return hashlib.sha256("/".join(self.path.parts[-2:]).encode() + data).digest()


def shared(folder: str) -> contextlib.AbstractContextManager[None]:
    """Lets JAX give a card what this worker has compiled for another. They must be of one model."""
    own = os.path.join(folder, str(os.getpid()))
    return compat.compilation_cache_in(own) if folder else contextlib.nullcontext()


def program_key(function: Callable[..., Any], arguments: Any, out_shardings: Any) -> Hashable:
    """Returns a cache key made of the code, its captured values, shapes, dtypes and shardings."""
    inputs, in_tree = jax.tree.flatten(arguments)
    outputs, out_tree = jax.tree.flatten(out_shardings)
    types = tuple((each.shape, each.dtype, each.sharding) for each in inputs)
    return (_by_value(function, ()), in_tree, types, out_tree, tuple(outputs))


def _as_text(key: Any) -> str:
    """Writes a key alike in every run. What cannot be written so keeps its address."""
    if isinstance(key, CodeType):
        where = (key.co_filename, key.co_firstlineno, key.co_name)
        return _as_text((where, key.co_code, key.co_names, key.co_consts))
    if isinstance(key, (FunctionType, MethodType, functools.partial, dict)):
        return _as_text(_by_value(key, ()))
    if isinstance(key, NamedSharding):
        return _as_text((key.mesh, repr(key.spec), key.memory_kind))
    if isinstance(key, Mesh):
        return f"{key.shape} {key.device_ids.tolist()}"
    if dataclasses.is_dataclass(key) and not isinstance(key, type):
        return _as_text((type(key), *(getattr(key, x.name) for x in dataclasses.fields(key))))
    if isinstance(key, (set, frozenset)):
        return repr(sorted(map(_as_text, key)))
    if type(key) in (tuple, list):
        return f"({', '.join(map(_as_text, key))})"
    return _as_text(key.__wrapped__) if hasattr(key, "__wrapped__") else repr(key)


def _by_value(value: Any, within: tuple[int, ...]) -> Any:
    """Keys a function by its code and captured values, as checks create new closures each time."""
    if id(value) in within:  # a function that refers to itself
        return within.index(id(value))
    parts: Any
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = (value.__code__, value.__defaults__, value.__kwdefaults__, captured)
    elif isinstance(value, MethodType):
        parts = (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        parts = (value.func, value.args, value.keywords)
    elif isinstance(value, dict):
        parts = value.items()
    elif type(value) in (list, tuple):
        parts = value
    else:
        try:
            hash(value)
        except TypeError:
            return object()  # which equals nothing, so the program is compiled again
        return (type(value), value)
    return (type(value), *(_by_value(part, (*within, id(value))) for part in parts))
