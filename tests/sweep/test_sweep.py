"""jaxcomm sweep."""

import re
import subprocess
import sys

import pytest

from jaxcomm.sweep.generator.known import KNOWN
from jaxcomm.sweep.generator.source import source_of
from tests.cases import run
from tests.command import LIMIT, environment, jaxcomm, site
from tests.stand_ins.plain_jax import run_plainly

# Stands for a compiler that gets concatenations wrong, aborts on sorts and refuses scatters.
# It spares the chains, since each further bug takes seconds to shrink.
FAULTY_COMPILER = """
    import jax, linecache, os
    def compile(self, *arguments, original=jax.stages.Lowered.compile):
        text, compiled = self.as_text(), original(self, *arguments)
        source = "".join(linecache.getlines("<case>"))
        if "num_partitions = 1 " not in text and "op_by_op" not in source:
            if "stablehlo.sort" in text:
                os.abort()
            if "stablehlo.scatter" in text:
                raise NotImplementedError("no scatter")
            compiled.spoil = "stablehlo.concatenate" in text
        return compiled
    def call(self, *arguments, original=jax.stages.Compiled.__call__):
        results = original(self, *arguments)
        return jax.tree.map(lambda x: x + 1, results) if getattr(self, "spoil", 0) else results
    jax.stages.Lowered.compile = compile
    jax.stages.Compiled.__call__ = call
"""


@pytest.mark.slow
def test_failures_are_told_apart_shrunk_grouped_and_saved(tmp_path):
    env = site(tmp_path, FAULTY_COMPILER)
    done = run(
        "sweep", "--cases", 14, "--seed", 294, "--no-regressions", "--save", tmp_path, env=env
    )
    ids = [f"{family}.{number:04}" for family in ("sweep", "chain") for number in range(14)]
    assert (done.code, list(done.results)) == (1, ids)
    assert {"pass", "fail", "skip"} == set(done.statuses.values())
    assert "that JAX refused" in done.text
    by_title = {finding["summary"].partition(" (")[0]: finding for finding in done.findings}
    assert by_title["sort aborts the process"]["cause"] == "crash"
    wrong = by_title["concatenate is wrong when sharded"]
    assert (wrong["cause"], wrong["devices"]) == ("compiler-bug", [])
    assert len(wrong["checks"]) > 1
    failed = sorted(id_ for id_, status in done.statuses.items() if status == "fail")
    assert sorted(id_ for finding in done.findings for id_ in finding["checks"]) == failed
    saved = tmp_path / "case_concatenate.py"
    assert "MESH = {'a': 2}\n" in saved.read_text()
    assert run("verify", saved, env=env).code == 1


def with_jax_alone(path, first=""):
    script = f"import jax, runpy\n{first}\nrunpy.run_path({str(path)!r}, run_name='__main__')"
    env = environment(JAX_PLATFORMS="cpu")
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=LIMIT)


@pytest.fixture(scope="module")
def regressions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("regressions")
    return run("sweep", "--cases", 0, "--save", folder, env=site(folder, FAULTY_COMPILER)), folder


@pytest.mark.slow
def test_a_known_bug_is_found_and_its_file_shows_it_with_jax_alone(regressions):
    done, folder = regressions
    assert done.statuses["regression.concatenate-partly-replicated"] == "fail"
    assert "like the known bug https://github.com/jax-ml/jax/issues/24576" in done.text
    saved = folder / "case_concatenate.py"
    assert "jaxcomm" not in saved.read_text()
    wrong_when_sharded = (
        "jit = jax.jit; jax.jit = lambda f, **how: jit("
        "(lambda *x: f(*x) + 1) if f.__name__ == 'fn' and how else f, **how)"
    )
    assert "Arrays are not equal" in with_jax_alone(saved, wrong_when_sharded).stderr
    assert with_jax_alone(saved).returncode == 0


# By regression: the title of its finding, its file, and what that shows with JAX alone.
LOCATED = {
    "pool-gradient-overlapping": (
        "first to diverge: select_and_scatter_add",
        "gradient_pool",
        "Arrays are not equal",
    ),
    "shift-in-place-then-reshape": (
        "scale then self-update then expand is wrong on one device too",
        "expand_scale_self_update",
        "Arrays are not equal\ncompiled for one device",
    ),
    "rotations-by-cropping-pads": (
        "stencil does not compile when sharded",
        "stencil_runtime_error",
        "(?s)Right when compiled for one device.*JaxRuntimeError",
    ),
    "fft-in-double-precision": (
        "fft does not compile when sharded",
        "fft_runtime_error",
        "JaxRuntimeError",
    ),
}


@pytest.mark.slow
def test_the_real_bugs_that_this_jax_has_are_found_and_located(regressions, tmp_path):
    done, folder = regressions
    real = [each for each in KNOWN if "partly-replicated" not in each.name]  # those concatenate
    for each in real:
        (tmp_path / f"{each.name}.py").write_text(source_of(each.program))
    plain = run_plainly(*(tmp_path / f"{each.name}.py" for each in real))
    saved = {}
    for each, (has_it, said) in zip(real, plain, strict=True):
        status = done.statuses[f"regression.{each.name}"]
        assert status in (("fail", "skip") if has_it else ("pass",)), (each.name, said)
        assert status == "fail" or "Arrays are not equal" not in said
        if has_it and each.name in LOCATED:
            words, file, shown = LOCATED[each.name]
            assert words in done.text
            saved[folder / f"case_{file}.py"] = shown
    for shown, (_, said) in zip(saved.values(), run_plainly(*saved), strict=True):
        assert re.search(shown, said)


def test_one_device_gives_no_verdict():
    assert run("sweep", "--devices", 1).code == 2


@pytest.mark.parametrize(
    "options", [("--cases", -1), ("--cases", 0, "--no-regressions"), ("--save", __file__)]
)
def test_bad_options_get_one_line(options):
    done = jaxcomm("sweep", *options)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
