"""Scripts for the tests of verify --, gate and bisect."""

import sys
import textwrap

from tests.command import ROOT, as_run, jaxcomm

TRAIN = ROOT / "tests/samples/scripts/train.py"
HEAD = """\
import os, sys, time
import jax, numpy as np
from jax import lax, numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def mesh():
    return Mesh(np.array(jax.devices()), ("a",))

def rows():
    values = np.arange(4.0 * mesh().size, dtype=np.float32).reshape(-1, 2)
    return jax.device_put(values, NamedSharding(mesh(), P("a")))

def per_device(body):
    if hasattr(jax, "shard_map"):
        return jax.shard_map(body, mesh=mesh(), in_specs=P("a"), out_specs=P(), check_vma=False)
    from jax.experimental.shard_map import shard_map
    return shard_map(body, mesh(), P("a"), P(), check_rep=False)

@jax.jit
def doubled(x):
    return 2 * x

@jax.jit
def unreduced(x):
    return per_device(lambda x: x[:, :2].sum(0))(x)

"""


def write_script(folder, text, name="train"):
    path = folder / f"{name}.py"
    path.write_text(HEAD + textwrap.dedent(text))
    return path


def verify(script, *options, words=(), env=None, **more):
    """The script's output is in the run's text."""
    own = ("--platform", "cpu", "--json", "-", *options)
    done = jaxcomm("verify", *own, "--", sys.executable, script, *words, env=env, **more)
    return as_run(done.returncode, done.stdout, done.stderr.replace("Traceback (most", "Its own"))
