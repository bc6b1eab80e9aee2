"""What a scheduler's gate makes of a node that hangs, and of one that another job uses."""

import json
import os
import shlex
import sys

import pytest

from tests import walkthroughs
from tests.command import ROOT, as_run, site
from tests.gpu.machines import LAUNCHER, emulated, only
from tests.stand_ins import health_check
from tests.stand_ins.health_check import DRAIN

pytestmark = pytest.mark.gpu

UNLISTED = ["--nvml=Processes 0=error 4", "--nvml=Processes 1=error 4"]  # as in a container
ALL_REDUCE = "--only collective.all-reduce"


def start_health_check(folder, machine, options="", first=""):
    """The manual's script. Its environment is empty, but for what the emulator adds."""
    build = os.environ.get("SOFTGPU_BUILD", f"{sys.prefix}/softgpu")
    emulator = [*LAUNCHER, *machine.emulator, "--"]
    first += f"\nexport PATH=/nonexistent SOFTGPU_BUILD={build}"
    options += f" --json {folder}/report.json"
    venv = health_check.venv(folder, options, first, shlex.join(emulator))
    return health_check.start(health_check.install(folder, venv=venv))


def results(folder):
    return {r["id"]: r for r in json.loads((folder / "report.json").read_text())["results"]}


@pytest.mark.slow
def test_the_health_check_drains_a_node_that_hangs_and_not_one_that_is_slow(tmp_path):
    machines = {
        "nvml": emulated("A100,A100", options=["--nvml=Init=hang"]),
        "start": emulated("A100,A100", "context-hang:1"),
        "collective": emulated("A100,A100", "nccl-hang:0,1"),
        "slow": emulated("A100,A100", "nccl-slow-start:1@90000"),
    }
    # Side by side, as they mostly wait for the script's own deadline.
    started = {n: start_health_check(tmp_path / n, m, ALL_REDUCE) for n, m in machines.items()}
    ended = {name: health_check.finish(process) for name, process in started.items()}
    status, calls = ended.pop("slow")
    assert (status, calls.split()[:4]) == (0, ["logger", "jaxcomm", "ERROR:", "interrupted:"])
    hung = {"nvml": "host.driver", "start": "host.jax", "collective": "collective.all-reduce"}
    for name, (status, calls) in ended.items():
        assert status == 0 and calls.startswith(f"{DRAIN}jaxcomm FAIL: hang"), (name, calls)
        assert results(tmp_path / name)[hung[name]]["status"] == "fail"


@pytest.mark.parametrize("models", ["A100", "A100,A100"])
def test_the_health_check_leaves_a_filled_card_alone(tmp_path, models):
    machine = emulated(models, "busy:0@81490M", options=UNLISTED)  # a context just fits
    started = start_health_check(tmp_path, machine, "--only ordinal.executable")
    assert health_check.finish(started) == (0, "logger jaxcomm ERROR: gpu-busy on device 0\n")
    assert results(tmp_path)["ordinal.executable"]["devices"] == [1] * models.count(",")


def test_the_health_check_passes_without_cupy_and_beside_a_job_that_leaves_room(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['cupy'] = None")
    chosen = f"{ALL_REDUCE} --only 'p2p.*' --only 'reshard.*' --only 'pipeline.1f1b'"
    machine = emulated("A100,A100", "busy:1@79800M")
    started = start_health_check(tmp_path, machine, chosen, f"PYTHONPATH={tmp_path}:$PYTHONPATH")
    assert health_check.finish(started) == (0, "")
    assert results(tmp_path)["collective.all-reduce"]["status"] == "pass"


@pytest.mark.parametrize(
    ("moment", "held", "chosen"),
    [("default_backend", 81920, "ordinal.executable"), ("device_put", 81490, "p2p.pairs")],
    ids=["before JAX starts", "during a check"],
)
def test_a_job_that_comes_after_the_survey_gives_no_verdict(tmp_path, moment, held, chosen):
    fill_card_1 = f"""
        import functools, os, jax

        def filling(original, *arguments, **options):
            with open(os.environ["JOB"], "r+b") as file:
                file.write(({held} << 20).to_bytes(8, "little"))
            return original(*arguments, **options)

        jax.{moment} = functools.partial(filling, jax.{moment})
    """
    machine = emulated("A100,A100", "busy:1@0", options=UNLISTED)
    # The emulator's launcher plays the job, and a file by its id says how much that holds.
    naming_it = ("sh", "-c", 'JOB=$SOFTGPU_MACHINE/card1/$PPID exec "$@"', "sh")
    check = (sys.executable, "-m", "jaxcomm", "check", *only(chosen), "--json", "-")
    done = machine.execute(*naming_it, *check, env=site(tmp_path, fill_card_1))
    run = as_run(done.returncode, done.stdout, done.stderr)
    assert run.code == 2, run.text
    assert {(cause, *devices) for cause, devices, _ in run.blamed} == {("gpu-busy", 1)}


def test_verify_does_not_pass_on_fewer_cards_because_one_is_nearly_full():
    run = emulated("A100,A100", "busy:1@81000M").jaxcomm("verify", ROOT / "tests/samples/case.py")
    assert (run.statuses, len(run.report["devices"])) == ({"verify.case": "pass"}, 2), run.text


@pytest.mark.slow
def test_the_walk_through_of_a_mixed_node_prints_what_the_manual_shows(tmp_path):
    machine = emulated("A100,A800", "memory-flip:1", options=["--memory", "1G"])
    walkthroughs.follow("Accept a mixed node", tmp_path, lambda *x: machine.execute(*x).stdout)
    assert "1650522003821" in (tmp_path / "ticket.html").read_text()
