"""Has XLA compile each program once in a run of the tests. Later commands load the result.

JAX's own cache will not do: its key has neither a card's model nor the program's source lines.
Emulated cards that differ only in name share their programs. Those of real GPUs are always
compiled, and so are those on a card unlike the process's first, to which JAX would bind them.
"""

import contextlib
import hashlib
import marshal
import os
import sys
from pathlib import Path

_FOLDER = os.environ["COMPILED_ONCE"]


def exec_source(text, *namespaces):
    """Stands in for `exec` in `dataclasses`, which compiles a thousand methods in a command."""
    path = f"{_FOLDER}/{sys.implementation.cache_tag}-{hashlib.sha256(text.encode()).hexdigest()}"
    try:
        with open(path, "rb", buffering=0) as kept:
            code = marshal.loads(kept.read())
    except OSError:
        code = compile(text, "<string>", "exec")
        _keep(path, marshal.dumps(code))
    exec(code, *namespaces)


def install():
    from jax._src import compiler

    if real := getattr(compiler, "backend_compile_and_load", None):  # old releases lack it
        compiler.backend_compile_and_load = lambda *arguments: _load_or_compile(real, *arguments)


def _load_or_compile(real, backend, module, devices, options, callbacks):
    is_emulated = backend.platform == "cpu" or "SOFTGPU_MACHINE" in os.environ
    first = backend.local_devices()[:1]  # a backend that only compiles has none
    kinds = {device.device_kind for device in (*first, *devices)}
    if callbacks or not is_emulated or not first or len(kinds) > 1:
        return real(backend, module, devices, options, callbacks)
    path = Path(_FOLDER, _key(backend, module, devices, options))
    if path.exists():
        return backend.deserialize_executable(path.read_bytes(), devices, options)
    executable = real(backend, module, devices, options, callbacks)
    with contextlib.suppress(RuntimeError):  # not every program can be saved
        _keep(path, executable.serialize())
    return executable


def _keep(path, content):
    draft = Path(f"{path}.{os.urandom(6).hex()}")
    with contextlib.suppress(OSError):
        draft.write_bytes(content)
        draft.replace(path)


def _key(backend, module, devices, options):
    import jaxlib
    from jax._src import cache_key

    flags = os.environ.get("XLA_FLAGS", "")
    flags = Path(flags).read_text() if os.path.isfile(flags) else flags
    # Nothing reads the source lines of jaxcomm's unoptimised kernels.
    has_lines = "xla_backend_optimization_level" not in dict(options.env_option_overrides)
    text = module.operation.get_asm(enable_debug_info=has_lines)
    on_gpus = backend.platform != "cpu"
    cards = [
        (each.process_index, (each.compute_capability, each.core_count) if on_gpus else each.id)
        for each in devices
    ]
    key = hashlib.sha256(repr((jaxlib.__file__, backend.platform, flags, cards, text)).encode())
    cache_key._hash_serialized_compile_options(key, options, strip_device_assignment=on_gpus)
    return key.hexdigest()
