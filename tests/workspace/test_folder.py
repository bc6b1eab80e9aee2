"""A run's copy of the working folder, under each way of guarding the real one."""

import os
import signal
import subprocess
import sys

import pytest

from jaxcomm.core.errors import UsageError
from jaxcomm.engine.scratch import scratch_folder
from jaxcomm.workspace import copying, folder
from tests.command import LIMIT, environment, wait_for
from tests.files import contents, require_guard, sparse

_VANDAL = """
    cat ../beside small data/3 latest outputs/old .venv/pyvenv.cfg; head -c 4 large
    cat data/near
    for each in small large dangling data/far data/near data/3 data/new latest \
        outputs/old outputs/large .venv/new "$1/small" "$1/large" "$PWD/small"; do
        (echo changed >"$each") 2>/dev/null && echo "wrote ${each#/*/project/}" >&2
    done
    mv large moved; rm -rf ./* .venv 2>/dev/null; echo own >"$1/../elsewhere/own"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "MOST_ENTRIES", 40)
    root = tmp_path / "project"
    for each in (root / "data", root / ".venv", tmp_path / "storage", tmp_path / "elsewhere"):
        each.mkdir(parents=True)
    texts = {"../beside": "a", "small": "b", "../storage/old": "d", ".venv/pyvenv.cfg": "e"}
    for name, text in (texts | {f"data/{n}": "c" for n in range(30)}).items():
        (root / name).write_text(text)
    sparse(root / "large")
    sparse(tmp_path / "storage" / "large")
    for name, target in {"latest": root / "small", "outputs": "../storage", "up": ".."}.items():
        (root / name).symlink_to(target)
    (root / "dangling").symlink_to(tmp_path / "storage" / "new")
    (root / "data" / "far").symlink_to(tmp_path / "storage" / "old")
    (root / "data" / "near").symlink_to("../../storage/old")
    monkeypatch.chdir(root)
    return root


@pytest.mark.parametrize("method", ["mount", "landlock"])
def test_a_command_sees_the_same_contents_and_changes_none(project, method):
    require_guard(method)
    before = contents(project), contents(project.parent / "storage")
    for _ in range(2):
        with folder.workspace(method) as space:
            command = [*space.launcher, "/bin/sh", "-c", _VANDAL, "sh", str(project)]
            done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
        assert done.stdout == "abcbde" + "data" + "d", done.stderr
        assert {"wrote small", "wrote outputs/old"} <= set(done.stderr.splitlines())
        assert "large" not in done.stderr and "data" not in done.stderr
        assert not space.scratch.exists()
    assert (contents(project), contents(project.parent / "storage")) == before
    assert method != "mount" or (project.parent / "elsewhere" / "own").exists()


def test_without_a_mount_absolute_paths_lead_to_the_copy_and_back(project):
    with folder.workspace("landlock") as space:
        word = space.inside(f"--out={project}/a:{project}2:/x{project}")
    assert word == f"--out={space.copy}/a:{project}2:/x{project}"
    assert space.outside(word) == f"--out={project}/a:{project}2:/x{project}"


def test_without_any_guard_what_cannot_be_copied_is_refused(project, monkeypatch):
    monkeypatch.setattr(folder, "best_method", lambda: "none")
    with pytest.raises(UsageError, match=r"large.* too large to copy"), folder.workspace():
        pass


def test_a_data_set_does_not_use_up_the_entries_of_other_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "MOST_ENTRIES", 200)
    for path in [*(f"data/{n // 10}/{n}" for n in range(400)), "runs/a/b/c/model.ckpt"]:
        (tmp_path / "user" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "user" / path).touch()
    made = copying.FolderCopy(tmp_path / "user", tmp_path / "copy", tmp_path / "through")
    made.make()
    assert (tmp_path / "copy/runs/a/b/c/model.ckpt").is_file()
    assert {path.parts[0] for path in made.large} == {"data"}


def test_the_next_run_removes_a_scratch_folder_that_lost_its_run_and_its_janitor(tmp_path):
    source = (
        "import os, sys; from jaxcomm.engine import scratch; scratch._janitor = lambda _: None\n"
        "with scratch.scratch_folder(sys.argv[1]) as it: (it / 'weights').touch(); os.read(0, 1)"
    )
    command = [sys.executable, "-c", source, tmp_path]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE) as other:
        (weights,) = wait_for(lambda: list(tmp_path.glob("*/weights")))
        with scratch_folder(tmp_path):
            assert weights.exists()
        other.send_signal(signal.SIGKILL)
    with scratch_folder(tmp_path):
        assert not weights.exists()
    assert os.listdir(tmp_path) == []
