"""A later release of JAX, which still works but has renamed something private."""

import compileall
import importlib.util
import re
import shutil
import sysconfig
import venv
from pathlib import Path


def python_with_renamed(folder, name):
    """Returns an interpreter whose copy of JAX has another name for `name`, throughout."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "rest.pth").write_text(sysconfig.get_path("purelib") + "\n")
    shutil.copytree(Path(importlib.util.find_spec("jax").origin).parent, packages / "jax")
    total = 0
    for path in packages.glob("jax/**/*.py"):
        text, count = re.subn(rf"\b{name}\b", f"{name}_renamed", path.read_text())
        if count:
            total += count
            path.write_text(text)
            compileall.compile_file(path, quiet=2)  # the gate lets no interpreter write bytecode
    assert total, f"JAX has no {name}"
    return folder / "bin" / "python"
