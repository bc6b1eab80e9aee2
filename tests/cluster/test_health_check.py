"""The manual's script for Slurm: under slurmd, and in the empty environment that it gives."""

import shutil

import pytest

from tests.command import wait_for
from tests.stand_ins import cluster, health_check
from tests.stand_ins.health_check import DRAIN, install, program, venv

BRIEF = "--platform cpu --devices 2 --only ordinal.executable"
WRONG = "jaxcomm FAIL: wrong-result"


def run(script, **settings):
    return health_check.finish(health_check.start(script, **settings))


@pytest.mark.parametrize(("damage", "status"), [("gone", 127), ("import", 1), ("option", 2)])
def test_a_jaxcomm_that_does_not_run_is_not_silent(tmp_path, damage, status):
    folder = tmp_path / "none" if damage == "gone" else venv(tmp_path, "--no-such-option")
    if damage == "import":
        program(folder / "bin/jaxcomm", f"exec {folder}/bin/python -c 'import no_such_package'")
    said = f"{DRAIN}jaxcomm did not run: status {status}\n"
    assert run(install(tmp_path, venv=folder)) == (0, said)


@pytest.mark.parametrize(("fault", "drained"), [("", False), ("--inject zeros,device=1", True)])
def test_only_a_bad_node_is_drained_with_its_reason(tmp_path, fault, drained):
    said = f"{DRAIN}{WRONG} on device 1\n"
    assert run(install(tmp_path, venv=venv(tmp_path, f"{BRIEF} {fault}"))) == (0, said * drained)


@pytest.mark.parametrize(
    ("fault", "said"),
    [("", "logger jaxcomm ERROR: cache-refused: "), ("--inject zeros,device=1", DRAIN + WRONG)],
)
def test_a_node_whose_cache_is_refused_is_checked_without_it(tmp_path, fault, said):
    (notes := tmp_path / "notes").write_text("mine")
    status, calls = run(install(tmp_path, venv=venv(tmp_path, f"{BRIEF} {fault}"), cache=notes))
    assert (status, calls.count("\n"), notes.read_text()) == (0, 1, "mine")
    assert calls.startswith(said)


def test_no_verdict_is_logged_and_drains_nothing(tmp_path):
    status, calls = run(install(tmp_path, venv=venv(tmp_path, f"{BRIEF} --deadline 0.01")))
    assert (status, calls.count("\n")) == (0, 1)
    assert calls.startswith("logger jaxcomm ERROR: interrupted")


def test_a_prolog_keeps_off_the_gpus_of_other_jobs(tmp_path):
    script = install(tmp_path, venv=venv(tmp_path, first=f"touch {tmp_path}/ran"))
    assert run(script, SLURM_JOB_ID="5") == (0, "")
    assert not (tmp_path / "ran").exists()


def faulty_on_one(folder, first=""):
    """As root under slurmd. It leaves a mark when it has ended."""
    fault = '$([ "$SLURMD_NODENAME" = one ] && echo --inject zeros,device=1)'
    real = install(folder, venv=venv(folder, f"{BRIEF} {fault}", first), scontrol=_scontrol(folder))
    return program(
        folder / "marking.sh", f"{real}; s=$?; : >{folder}/$SLURMD_NODENAME.ran; exit $s"
    )


def _scontrol(folder):
    """The test's slurm.conf is not at the usual place."""
    real = shutil.which("scontrol")
    return program(folder / "own-scontrol", f'SLURM_CONF={folder}/slurm.conf exec {real} "$@"')


def reasons(space):
    return dict(line.split(" ", 1) for line in space.run("sinfo -h -N -o '%N %E'").splitlines())


@pytest.mark.slow
def test_slurmd_drains_the_faulty_node_with_the_reason_and_no_other(tmp_path):
    cluster.require("scontrol")
    settings = health_check.slurm_conf(faulty_on_one(tmp_path))
    with cluster.slurm(tmp_path, settings, awaited="idle,drain") as space:
        wait_for(lambda: all((tmp_path / f"{node}.ran").exists() for node in ("one", "two")), 120)
        said = reasons(space)
    assert said["one"].startswith(WRONG) and said["two"] == "none", said
    assert (tmp_path / "calls").read_text() == ""


@pytest.mark.slow
def test_a_prolog_checks_the_jobs_gpus_and_keeps_the_job_off_a_faulty_node(tmp_path):
    cluster.require("scontrol")
    script = faulty_on_one(tmp_path, f"echo $CUDA_VISIBLE_DEVICES >{tmp_path}/mask")
    with cluster.slurm(tmp_path, f"Prolog={script}\n") as space:
        space.run(f"cd {tmp_path}; sbatch -w one --gpus=1 --no-requeue --wrap 'touch trained'")
        wait_for(lambda: (tmp_path / "one.ran").exists() and not space.run("squeue -h"), 120)
        said = reasons(space)
    assert said["one"].startswith(WRONG) and said["two"] == "none", said
    assert ((tmp_path / "mask").read_text(), (tmp_path / "trained").exists()) == ("0\n", False)
