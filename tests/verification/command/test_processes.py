"""Jobs of several processes, and what a call's arguments show by themselves."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.command import LIMIT, environment
from tests.scripts import ON_THE_MESH, TWO_PROCESSES, verify, write_script

pytestmark = pytest.mark.slow


def causes(done):
    return {each["checks"][0].removeprefix("verify."): each["cause"] for each in done.findings}


def test_the_slips_of_a_job_of_several_processes_are_told_apart(tmp_path):
    text = """
for name, seed, data, more in (
    ("healthy", 0, rank, 1.0), ("seeded", rank, rank, 1.0), ("tiled", 0, 0, 1.0),
    ("host_value", 0, rank, 1.0 + rank),
):
    function, w = step(name), {"w1": drawn(seed), "w2": drawn(seed + 2)}
    for n in range(3):
        w = jax.block_until_ready(function(w, drawn([n, data], "a"), more))
made = step("keyed", lambda key: jax.random.normal(key, (4,)))(jax.random.key(rank))
step("later", lambda w: 2 * w)(made).block_until_ready()
step("unused_value", lambda x, _: x.sum())(drawn(rank, "a"), rank).block_until_ready()
step("forgotten", per_device(lambda x: x))(drawn(rank, "a")).block_until_ready()
"""
    done = verify(write_script(tmp_path, TWO_PROCESSES + text))
    assert causes(done) == {
        "seeded": "unequal-arguments",
        "tiled": "duplicate-data",
        "host_value": "unequal-arguments",
        "keyed": "unequal-arguments",
        "later": "unequal-arguments",
        "forgotten": "missing-reduction",
    }, done.text
    assert "the copies of args[0]['w1'], args[0]['w2'] differed before the call" in done.text
    assert done.statuses["verify.healthy"] == "pass"


def test_a_hang_names_the_process_that_never_arrived_with_its_stack(tmp_path):
    text = """
def next_batch(n):
    time.sleep(999 if (n, rank) == (3, 1) else 0)
    return drawn([n, rank], "a")

function, w = step("train"), drawn(0)
for n in range(8):
    w = jax.block_until_ready(function(w, next_batch(n)))
"""
    done = verify(write_script(tmp_path, TWO_PROCESSES + text), "--timeout", 0.7)
    (found,) = (each for each in done.findings if each["cause"] == "hang")
    assert "process 1 never began call 4" in found["summary"], done.text
    assert "in next_batch" in found["evidence"][1]


def test_within_one_process_too(tmp_path):
    text = """
        def batch(n, parts):
            values = np.random.default_rng(n).standard_normal((parts, 16), np.float32)
            return np.tile(values, (2 // parts, 1))

        def split(x): return jax.device_put(x, rows().sharding)
        def named(name):
            def function(x, *rest): return 2 * x
            function.__name__ = name
            return function

        tiled, mapped = jax.jit(named("tiled")), jax.pmap(named("mapped"))
        prompts, fixed = jax.jit(named("prompts")), jax.jit(named("fixed"))
        for n in range(3):
            tiled(split(batch(n, 1))), mapped(batch(n, 1)), fixed(split(batch(0, 1)))
            prompts(split(batch(n, 1)), split(batch(n, 2)))
        train, evaluate = jax.pmap(named("train")), jax.pmap(named("evaluate"))
        w = batch(0, 1)[:, :12]
        for n in range(9):
            w = train(w)
            n > 5 and evaluate(w)
        parts = [jax.device_put(np.float32([n]), each) for n, each in enumerate(jax.devices())]
        w = jax.make_array_from_single_device_arrays((1,), NamedSharding(mesh(), P()), parts)
        jax.jit(named("seeded"))(rows(), w)
    """
    done = verify(write_script(tmp_path, text), "--devices", 2)
    expected = {"tiled": "duplicate-data", "mapped": "duplicate-data"}
    assert causes(done) == expected | {"seeded": "unequal-arguments"}, done.text


TRAINING = """
from tests.verification.data import miscompiled

def train(name, bug):
    def loss(w, x):
        return (lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x, w)[0] ** 2).mean()

    def function(w, x):
        return w - 0.1 * bug(jax.grad(loss)(w, x).reshape(-1, 4)).reshape(w.shape)

    function.__name__ = name
    split = NamedSharding(mesh(), P(None, "a"))
    function = jax.jit(function, donate_argnums=0, out_shardings=split)
    weights = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32) / 4
    w = jax.make_array_from_callback(weights.shape, split, weights.__getitem__)
    for n in range(2):
        w = function(w, drawn([n, rank], "a"))

def mapped(name, reduce):
    step(name, per_device(lambda x: reduce(jnp.tanh(x).mean(0), "a")))(drawn(rank, "a"))
"""


def test_a_program_that_no_process_holds_is_judged_and_diagnosed_on_the_mesh(tmp_path):
    text = """
from jaxcomm.verification.programs.reference import reruns, tolerance

reruns.RERUNS = tolerance.RERUNS = 8  # each operation of each one waits for gloo
step("constant", lambda x: x * np.float32([1, 2, 3, 4 + rank]))(drawn(rank, "a"))
train("healthy", lambda g: g)
rows_of = lambda g: lax.with_sharding_constraint(g, NamedSharding(mesh(), P("a")))
train("miscompiled", lambda g: miscompiled(1.01, unless_replicated=True)(rows_of(g)))
mapped("summed", lax.psum)
mapped("forgotten", lambda x, _: x)
"""
    script = write_script(tmp_path, TWO_PROCESSES + ON_THE_MESH + TRAINING + text)
    done = verify(script)
    assert causes(done) == {
        "miscompiled": "compiler-bug",
        "summed": "mesh-dependent",
        "forgotten": "missing-reduction",
        "constant": "unequal-arguments",
    }, done.text
    assert done.statuses["verify.healthy"] == "pass" and "it is 2 times" in done.text
    (found,) = (each for each in done.findings if each["cause"] == "compiler-bug")
    assert "first to diverge: custom_partitioning" in "".join(found["evidence"]), done.text
    assert found["cure"]["verified"] and "on devices 0, 1" in found["summary"]


@pytest.mark.parametrize("both", [True, False])
def test_one_jaxcomm_for_each_process_gives_one_verdict_and_none_waits_forever(tmp_path, both):
    text = """
from jaxcomm.verification.programs import team

team._MEETING_SECONDS = float(os.environ["PATIENCE"])
if rank:  # a path of its own
    jax.jit(lambda x: x + 1)(np.ones(2))
step("healthy", lambda x: jnp.tanh(x).sum(0))(drawn(rank, "a"))
step("forgotten", per_device(lambda x: x.sum(0)))(drawn(rank, "a"))
print("finished")
"""
    script = write_script(tmp_path, TWO_PROCESSES + text)
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
    env = {"PATIENCE": 60 if both else 1}

    def host(rank):
        if rank == 0 or both:
            return verify(script, words=(address, rank), env=env)
        command = [sys.executable, script, address, str(rank)]
        return subprocess.run(command, env=environment(JAX_PLATFORMS="cpu", **env), timeout=LIMIT)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(host, (0, 1))
    assert "finished" in first.text
    if both:
        assert first.statuses == {"verify.healthy": "pass", "verify.forgotten": "fail"}, first.text
        statuses = {**first.statuses, "verify.lambda": "pass"}
        assert (second.code, second.statuses, causes(second)) == (1, statuses, causes(first))
    else:
        assert (first.code, second.returncode) == (2, 0), first.text
        assert "process 1 did not take part" in first.text


@pytest.mark.any_jax
def test_a_pmap_over_both_processes_and_a_call_of_verify_by_both(tmp_path):
    text = """
def trainer(name, reduce):
    def function(w, x, rate):
        return w - rate * reduce(jax.grad(lambda w: (jnp.tanh(x @ w) ** 2).mean())(w), "i")
    function.__name__ = name
    return jax.pmap(function, "i", in_axes=(0, 0, None), donate_argnums=0)

for function in (trainer("right", lax.pmean), trainer("summed", lax.psum)):
    w = np.random.default_rng(0).standard_normal((1, 4, 4), np.float32)
    for n in range(2):
        w = function(w, np.random.default_rng([n, rank]).standard_normal((1, 3, 4), "f"), 0.1)

import jaxcomm
forgotten = jaxcomm.verify(per_device(lambda x: x.sum(0)), drawn(rank, "a"), diagnose=False)
print("verify says", jaxcomm.verify(jnp.tanh, drawn(rank, "a")).verdict, forgotten.verdict, end=".")
"""
    done = verify(write_script(tmp_path, TWO_PROCESSES + text))
    assert (done.statuses["verify.right"], causes(done)) == (
        "pass",
        {"summed": "mesh-dependent"},
    ), done.text
    assert done.text.count("verify says") == 2 and " pass fail" in done.text
