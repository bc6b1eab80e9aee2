"""ordinal.kernels runs what real models run, on every multiprocessor, within what cards may do."""

import pytest

from tests.command import FULL_SIZE, ROOT
from tests.gpu.machines import emulated, only
from tools.softgpu.instructions import kinds_run

pytestmark = pytest.mark.gpu
KEEP, CORES = {"SOFTGPU_KEEP_PTX": 1, **FULL_SIZE}, 132
KERNELS = (*only("ordinal.kernels"), "--no-diagnose")
# It feeds the tensor cores inside cuBLAS, whose stand-in runs no PTX.
IN_CUBLAS = {"ldmatrix.shared.i16"}


@pytest.mark.slow
def test_every_kind_of_instruction_in_real_models_runs_on_every_core_of_a_rough_card(tmp_path):
    machine = emulated("H100", "rough:0")
    machine.folder = tmp_path / "models"
    done = machine.python(ROOT / "tests/gpu/real_models.py", env=KEEP)
    assert done.returncode == 0, done.stderr
    machine.folder = tmp_path / "check"
    run = machine.check(*KERNELS, "--level=full", env=KEEP)
    assert run.code == 0, run.text
    needed = kinds_run(tmp_path / "models")
    assert {"rsqrt.approx.f32", "atom.global.add.f32"} < needed
    assert needed - kinds_run(tmp_path / "check", CORES) <= IN_CUBLAS
    (shares,) = run.results["ordinal.kernels"]["facts"]["shares of bounds"].values()
    assert 0.5 < shares["float32 rsqrt"] <= 1


@pytest.mark.any_jax
@pytest.mark.slow
def test_the_quick_level_names_each_bad_card_and_not_the_one_healthy():
    faults = [
        *("instruction-stuck:0@0=rsqrt.f32", "one-core:0@107"),
        "operand-stuck:1@1=bfloat16",
        "instruction-stuck:3@0=atom.add.f32",
    ]
    run = emulated("A100,A100,A100,A100", *faults).check(*KERNELS, env=FULL_SIZE)
    assert (run.code, run.blamed) == (1, [("wrong-result", [n], []) for n in (0, 1, 3)]), run.text


@pytest.mark.parametrize("fault", ["instruction-off:0=rsqrt", "operand-stuck:0@1=bfloat16"])
def test_a_card_with_no_twin_is_named(fault):
    run = emulated("A10", fault).check(*KERNELS)
    assert (run.code, run.blamed) == (1, [("wrong-result", [0], [])]), run.text
