"""Gives an interpreter XLA's GPU compiler, without writing into its environment."""

import os
from pathlib import Path

from jaxcomm.engine.environment import Interpreter
from jaxcomm.environments.uv import INSTALL_SECONDS, Unavailable, Uv

# JAX's plugin and ptxas, for each major version of CUDA. No driver or other library is needed.
_PACKAGES = (("jax-cuda12", "nvidia-cuda-nvcc-cu12"), ("jax-cuda13", "nvidia-cuda-nvcc"))


async def with_gpu_compiler(python: Interpreter, builder: Uv, folder: Path) -> Interpreter:
    """Installs the plugin of the interpreter's own jaxlib in `folder`, unless it has one."""
    if python.has_a_gpu_plugin:
        return python
    problems, version = [], python.versions.get("jaxlib")
    for plugin, assembler in _PACKAGES:
        install = ["pip", "install", "--python", python.path, "--target", str(folder)]
        try:
            with builder.indexes() as indexes:
                wanted = ("-r", indexes, "--", f"{plugin}-plugin=={version}", assembler)
                await builder.run(INSTALL_SECONDS, *install, *wanted)
        except Unavailable as error:
            problems.append(error)
        else:
            path = (python.environment().get("PYTHONPATH"), str(folder))
            return python.changed({"PYTHONPATH": os.pathsep.join(filter(None, path))})
    raise Unavailable(f"XLA's GPU compiler does not install for jaxlib {version}: {problems[0]}")
