"""The main job on healthy devices, and what it prints."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest

from jaxcomm.core import catalog
from tests.command import LIMIT, ROOT, check, environment, jaxcomm, site
from tests.conftest import USER_ENVIRONMENT


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.json"
    done = subprocess.run(
        [sys.executable, "-m", "jaxcomm.test_install", "--platform", "cpu", "--json", path],
        cwd=ROOT,
        env={**USER_ENVIRONMENT, "NCCL_DEBUG": "WARN", "JAX_MY_TOKEN": "hush", "OTHER": "hush"},
        capture_output=True,
        text=True,
        timeout=LIMIT,
    )
    return done, json.loads(path.read_text())


def test_a_healthy_run_fits_one_screen(healthy):
    done, _ = healthy
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    assert len(lines) <= 24
    assert lines[-1].startswith("PASS: ")
    assert "No GPU was tested" in done.stdout
    assert "\x1b" not in done.stdout
    for family in ("ordinal", "shard", "pipeline", "collective", "copy", "p2p", "reshard"):
        assert sum(line.split()[:2] == ["pass", family] for line in lines) == 1


def test_the_report_has_the_fixed_keys(healthy):
    _, report = healthy
    fixed = {key: report[key] for key in ("format", "verdict", "platform", "gpus", "findings")}
    assert fixed == {"format": 1, "verdict": "pass", "platform": "cpu", "gpus": [], "findings": []}
    quick = {
        row.id
        for row in catalog.select("quick", (), ["mixed.*", "*one-gpu", "p2p.two-way"])
        if row.function and row.level == "quick"
    }
    assert quick <= {result["id"] for result in report["results"]}


def test_the_report_holds_only_allowed_variables(healthy):
    _, report = healthy
    assert report["environment"]["NCCL_DEBUG"] == "WARN"
    assert "hush" not in json.dumps(report)


def test_every_judgement_and_the_proof_of_sharding_ran(healthy):
    results = {result["id"]: result for result in healthy[1]["results"]}
    assert set(results["shard.2d"]["comparisons"]) == {"exact", "calibrated", "replicas"}
    assert 0 < results["shard.2d"]["error"] < results["shard.2d"]["bound"] < 1e-5
    assert results["shard.2d"]["facts"]["mesh"] == {"data": 2, "model": 4}
    assert "all-reduce" in results["shard.data"]["facts"]["collectives"]["exact train step"]
    assert 0 not in results["collective.subgroups"]["devices"]
    # An upload and a copy for each ordered pair.
    assert results["copy.pairs"]["comparisons"] == {"bitwise": 2 * 8 * 7}


@pytest.mark.slow
def test_the_full_level_passes():
    run = check("--level", "full", "--devices", 4)
    assert run.code == 0, run.text
    not_here = ["host.*", "mixed.*", "*one-gpu", "*.sizes-transport", "p2p.two-way"]
    assert {row.id for row in catalog.select("full", (), not_here)} <= set(run.statuses)
    assert run.statuses["shard.bfloat16"] == run.statuses["pipeline.four-stages"] == "pass"
    assert run.results["p2p.pairs"]["comparisons"] == {"bitwise": 6 * 2 * 3}
    assert run.results["pipeline.processes"]["facts"]["transport"] == "gloo"
    assert len(run.results["pipeline.processes"]["facts"]["most passes in flight"]) == 3 * 3
    assert run.results["shard.3d"]["detail"] == "needs 8 devices; this run has 4"


@pytest.mark.parametrize("devices", [7, 64])
@pytest.mark.slow
def test_every_device_takes_part(devices):
    checks = ("shard.2d", "pipeline.two*") if devices == 64 else ("shard.*", "pipeline.*")
    run = check("--devices", devices, *(f"--only={each}" for each in checks))
    assert run.code == 0, run.text
    for result in run.results.values():
        assert (result["status"], result["devices"]) == ("pass", list(range(devices)))


def test_one_device_skips_the_rest_with_a_reason():
    run = check("--devices", 1)
    assert run.code == 0
    assert run.statuses["ordinal.train-step"] == "pass"
    assert run.results["shard.data"]["detail"] == "needs 2 devices; this run has 1"


def test_a_run_that_tests_nothing_has_no_verdict():
    run = check("--devices", 1, "--only", "shard.*")
    assert (run.code, run.report["verdict"]) == (2, "error")


@pytest.mark.slow
def test_the_users_settings_and_stray_files_do_no_harm(tmp_path):
    for name in ("jax.py", "models.py", "numpy.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    settings = {
        "JAX_ENABLE_X64": 1,
        "JAX_NUM_CPU_DEVICES": 5,
        "JAX_NUMPY_RANK_PROMOTION": "raise",
        "JAX_NUMPY_DTYPE_PROMOTION": "strict",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=5",
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    run = check("--devices", 3, env=settings, cwd=tmp_path)
    assert (run.code, len(run.report["devices"])) == (0, 3), run.text
    assert not list(tmp_path.glob("cache/*"))


def test_workers_do_not_preallocate_and_survive_a_backend_started_early(tmp_path):
    early = """
        import os, jax
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false" or os._exit(9)
        jax.numpy.ones(3).block_until_ready()
    """
    settings = {**site(tmp_path, early), "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    assert check("--devices", 2, "--only", "collective.all-reduce", env=settings).code == 0


def test_list_runs_nothing_and_follows_the_globs():
    done = jaxcomm("check", "--list", "--only", "shard.*", "--skip", "*.2d")
    ids = [line.split()[0] for line in done.stdout.splitlines()]
    assert ids == ["shard.data", "shard.tensor", "shard.fsdp", "shard.shard-map"]


def _on_terminal(**settings):
    leader, follower = pty.openpty()
    command = ["check", "--platform", "cpu", "--devices", "2", "--only", "copy.*"]
    env = environment(TERM="xterm", **settings)
    with subprocess.Popen(
        [sys.executable, "-m", "jaxcomm", *command], stdout=follower, env=env
    ) as p:
        shown = b""
        while select.select([leader], [], [], 0.2)[0] or p.poll() is None:
            if select.select([leader], [], [], 0)[0]:
                shown += os.read(leader, 65536)
    os.close(leader)
    os.close(follower)
    return shown.decode()


def test_a_terminal_gets_live_progress_and_colour_unless_no_color_is_set():
    coloured, plain = _on_terminal(NO_COLOR=""), _on_terminal(NO_COLOR="1")
    assert "import jax" in coloured and "import jax" in plain
    assert "\x1b[32m" in coloured
    assert "\x1b[32m" not in plain and "PASS" in plain


def test_a_closed_pipe_does_not_cost_the_report(tmp_path):
    path = tmp_path / "report.json"
    command = ["check", "--platform", "cpu", "--devices", "2", "--only", "copy.*", "--json", path]
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "jaxcomm", *command],
        stdout=writer,
        stderr=subprocess.PIPE,
        env=environment(),
        timeout=LIMIT,
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(path.read_text())["verdict"] == "pass"
