"""--target, with XLA's GPU compiler and no GPU, not even an emulated one."""

import importlib.util
import subprocess
import sys
import sysconfig

import pytest

from jaxcomm.core.targets import CARDS
from tests.cases import run, write_case
from tests.command import ROOT, as_run, jaxcomm
from tests.gpu.machines import Machine
from tests.scripts import verify, write_script

pytestmark = pytest.mark.gpu
GIB = 1 << 30


def costs(done, name):
    return done.results[f"verify.{name}"]["costs"]


@pytest.mark.any_jax
def test_programs_that_a_script_runs_or_only_lowers_are_compiled(tmp_path):
    text = """
        grid = Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"))
        pin = lax.with_sharding_constraint
        def on(*spec): return NamedSharding(grid, P(*spec))
        def step(x):
            x = lax.with_sharding_constraint(jnp.tanh(x), on("a", "b"))
            return pin(x.reshape(-1, 8, 32), on(None, None, ("b", "a"))) + 1  # RESHARDS
        jax.jit(step)(jax.device_put(np.ones((64, 256), "f4"), on("a")))
        def outer(a): return a[:, None] * a  # TOO LARGE
        shape = jax.ShapeDtypeStruct((1 << 16,), "f4")
        jax.jit(outer, in_shardings=on("a"), out_shardings=on("a")).lower(shape)
        def offloaded(x, unused, *far):
            return sum((x * jax.device_put(each, on())).sum() for each in far)
        def large(sharding): return jax.ShapeDtypeStruct((1 << 28,), "f4", sharding=sharding)
        unused, host = jax.ShapeDtypeStruct((1 << 33,), "f4"), on().with_memory_kind("pinned_host")
        jax.jit(offloaded).lower(large(on()), unused, large(host))
        jax.jit(outer, in_shardings=on("a"), out_shardings=on()).lower(shape)
    """
    script = write_script(tmp_path, text)
    lines = {x.rpartition("# ")[2]: n for n, x in enumerate(script.read_text().splitlines(), 1)}
    done = verify(script, "--target", "tesla t4")
    (found,) = done.findings
    assert (done.code, found["checks"], len(costs(done, "outer"))) == (1, ["verify.outer"], 2)
    assert costs(done, "offloaded")[0]["arguments"] == GIB
    assert found["cause"] == "out-of-memory" and "16.0 GiB of each T4" in found["summary"]
    assert f"train.py:{lines['TOO LARGE']}" in found["evidence"][1]
    (step,) = costs(done, "step")
    assert step["devices"] == 8 and step["collectives"][0]["size"] >= 64 * 256 * 4 // 8
    assert step["rematerialised"][0]["source"].endswith(f"train.py:{lines['RESHARDS']}")


def test_a_70b_step_given_as_shapes_fits_64_h100s():
    done = run("verify", ROOT / "tools/benchmark/samples/llama_shapes.py", "--target", "H100")
    (cost,) = costs(done, "llama_shapes")
    assert (done.code, cost["devices"]) == (0, 64), done.text
    assert cost["arguments"] == pytest.approx(3 * 4 * 69.5e9 / 64, rel=0.01)  # Adam in float32
    assert GIB < cost["scratch"] < cost["capacity"] and "only compiled" in done.text


def test_every_card_compiles_a_product():
    code = f"""
import jax, numpy as np
from jaxcomm.verification.programs.costs import target
from jaxcomm.verification.programs.tracing.trace import VerifyRequest
x = jax.ShapeDtypeStruct((64, 64), np.float16)
program = target.by_shapes(VerifyRequest(lambda x: jax.numpy.tanh(x @ x), (x,), None))
for model in {list(CARDS)}:
    target.compile_for(model, program, "", lambda x: print(type(x).__name__, model, x))
"""
    env = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": 1}
    said = Machine().python("-c", code, env=env).stdout
    compiled = {line.split()[1] for line in said.splitlines() if line.startswith("Cost ")}
    # CUDA 13 has dropped Volta.
    dropped = {"V100", "V100-32"} if importlib.util.find_spec("jax_cuda13_plugin") else set()
    assert compiled >= set(CARDS) - dropped, said
    assert "does-not-compile" not in said


def test_the_gate_pins_for_memory_on_the_target(tmp_path):
    text = """
        import os, sys
        def make_args(): return (jax.ShapeDtypeStruct((1 << 14,), np.float32),)
        def fn(x):
            rows = 2048 if "theirs" in sys.prefix else 1024
            return (x[:rows, None] * x).cumsum(1).max(0)
    """
    theirs = tmp_path / "theirs"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", theirs], check=True, timeout=60)
    packages = next(theirs.glob("lib/*/site-packages"))
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    sides = ("--old", sys.executable, "--new", theirs, "--target", "A800", "--json", "-")
    done = jaxcomm("gate", write_case(tmp_path, "wide", text), *sides, cwd=tmp_path)
    done = as_run(done.returncode, done.stdout, done.stderr)
    assert (done.code, done.report["decision"]) == (1, "pin"), done.text
    assert done.findings[0]["cause"] == "memory-grew" and "of each A800" in done.report["summary"]
