"""Case files for the tests of verify, compare and bisect."""

import textwrap

from tests.command import as_run, jaxcomm

_HEAD = """\
import jax
import numpy as np

MESH = {"a": 2}
IN_SPECS = (("a",),)
OUT_SPECS = ("a",)

def make_args():
    return (np.arange(8, dtype=np.float32),)

def fn(x):
    return x[::-1] * 2
"""
# Wrong on every release, and wherever WRONG is set.
UNREDUCED = """
    import os
    from jax.sharding import Mesh, PartitionSpec as P
    from jaxcomm.device.compat import shard_map

    OUT_SPECS = ()

    def fn(x):
        mesh = Mesh(np.array(jax.devices()[:2]), ("a",))
        total = (lambda x: x) if os.environ.get("WRONG") else (lambda x: jax.lax.psum(x, "a"))
        return shard_map(total, mesh, P("a"), P())(x)
"""


def write_case(folder, name, changes=""):
    path = folder / f"{name}.py"
    path.write_text(_HEAD + textwrap.dedent(changes))
    return path


def run(command, *arguments, env=None, cwd=None):
    platform = ("--platform", "cpu") * (command != "compare")
    done = jaxcomm(command, *arguments, *platform, "--json", "-", env=env, cwd=cwd)
    return as_run(done.returncode, done.stdout, done.stderr)
