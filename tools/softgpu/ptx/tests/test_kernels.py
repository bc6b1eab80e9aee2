"""Whole kernels, as nvcc compiles them, against NumPy."""

import math
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from binding import Module
from numpy.testing import assert_allclose, assert_array_equal


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    source, ptx = Path(__file__).with_name("kernels.cu"), tmp_path_factory.mktemp("ptx") / "k.ptx"
    subprocess.run(["nvcc", "-ptx", "-arch=sm_80", "-lineinfo", "-o", ptx, source], check=True)
    return Module(ptx.read_text())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_libdevice(module, rng, dtype):
    x, out = rng.uniform(0, 9, 1000).astype(dtype), np.zeros((1000, 7), dtype)
    module.launch(f"library_{dtype}", 10, 100, x, out)
    x, power = x.astype(float), float(np.array(1.7, dtype))
    wanted = [np.tanh(x), np.exp(x), np.log(x), np.sqrt(x), x**power]
    wanted += [np.vectorize(math.erf)(x), np.sin(x * 2**30)]
    assert_allclose(out.T, wanted, rtol=3 * np.finfo(dtype).eps)


def test_vectors_through_shared_memory(module, rng):
    x, out = rng.random((2, 24, 24, 4), np.float32)
    module.launch("transpose", (3, 3), (8, 8), x, out)
    assert_array_equal(out, x.swapaxes(0, 1))


def test_barriers_and_dynamic_shared_memory(module, rng):
    x = rng.integers(-999, 999, (3, 1024), np.int32)
    wanted = np.sort(x)
    module.launch("bitonic_sort", 3, 1024, x, shared=4096)
    assert_array_equal(x, wanted)


def test_warp_instructions_after_divergence(module):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    def ballot(flags):
        return int(flags @ (1 << np.arange(32)))

    out, t = np.zeros((9, 64), np.uint32), np.arange(64)
    module.launch("diverge", 1, 64, out)
    x = np.array([steps(n + 1) for n in t])
    warps = x.reshape(2, 32)[t // 32]
    wanted = [x, x[t - 3 * (t % 8 >= 3)], x[t + 3 * (t % 16 < 13)], x[t ^ 5], x[t // 4 * 4 + 2]]
    wanted += [
        [ballot(w % 2) for w in warps],
        [ballot(w == n) for w, n in zip(warps, x, strict=True)],
    ]
    wanted += [x.reshape(4, 16).max(1)[t // 16], [sum(x > 20)] * 64]
    assert_array_equal(out, wanted)


def test_atomics_from_several_host_threads(module, rng):
    x = rng.integers(-99, 99, 500, np.int32)
    ints, floats, halves = np.zeros(5, np.int32), np.zeros(1, np.float32), np.zeros(2, np.float16)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: module.launch("atomics", 5, 100, x, ints, floats, halves), "abc"))
    assert_array_equal(ints, [3 * x.sum(), x.min(), np.bitwise_xor.reduce(x), 0, 1500])
    assert_array_equal([*floats, *halves], [3 * x.sum(), 1500, 3 * sum(x & 1)])


def test_a_spinning_warp_lets_the_others_run(module):
    flags = np.int32([0, 0, 0, 1])
    module.launch("relay", 1, 96, flags)
    assert_array_equal(flags, [4, 3, 2, 1])


def test_calls_and_address_spaces(module):
    assert_array_equal(module.variable("offsets", np.float32), [10, 20, 0, 0])
    module.variable("weights", np.float32)[0] = 100
    out, t = np.zeros(40), np.arange(40)
    module.launch("spaces", 1, 40, np.int8(3), out)
    assert_array_equal(out, np.choose(t % 4, [3 * t, 3, 105, 20]) + np.where(t % 2, t, 3))


@pytest.mark.parametrize("name, depth", [("bf16", 16), ("tf32", 8)])
def test_tensor_cores(module, rng, name, depth):
    dtype = ml_dtypes.bfloat16 if name == "bf16" else np.float32
    a, b = rng.random((16, depth)).astype(dtype), rng.random((depth, 8)).astype(dtype)
    out = np.ones((16, 8), np.float32)
    module.launch(f"multiply_{name}", 1, 32, a, b, out)
    a, b = ((x.astype("f4").view("u4") >> 13 << 13).view("f4").astype(float) for x in (a, b))
    assert_allclose(out, a @ b + 1, rtol=1e-7)
