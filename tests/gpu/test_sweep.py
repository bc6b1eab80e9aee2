"""What the sweep says of XLA's GPU compiler."""

import re

import pytest

from tests.command import ROOT
from tests.gpu.machines import emulated

pytestmark = pytest.mark.gpu

# A product over 32 elements whose second 16 are the registers of its first.
REPEATED = r"mma\S*m16n8k32\S*s8\S*\s+\{.*\},\s+\{(%r\d+, %r\d+), \1\},\s+\{(%r\d+), \2\}"


def test_an_int8_product_is_wrong_just_if_its_ptx_counts_each_term_twice(tmp_path):
    flags = f"--xla_gpu_autotune_level=0 --xla_dump_to={tmp_path} --xla_dump_emitter_re=.*"
    machine = emulated("H100,H100", options=["--default-xla"])
    done = machine.python(ROOT / "docs/bugs/gpu_narrow_dot.py", env={"XLA_FLAGS": flags})
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    if re.search(REPEATED, ptx):
        assert "Mismatched elements: 32 / 32" in done.stderr
    else:
        assert (done.returncode, bool(ptx)) == (0, True), done.stderr
