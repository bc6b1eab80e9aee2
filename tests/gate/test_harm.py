"""gate and bisect leave the user's files alone, and install and run what was asked for."""

import signal
import subprocess
import sys

import pytest

from jaxcomm.environments.pip_settings import PipSettings
from tests.command import as_run, environment, jaxcomm, site, wait_for
from tests.files import contents, require_guard, sparse
from tests.scripts import write_script
from tests.stand_ins.releases import index_in, write_wheel

pytestmark = pytest.mark.slow
SIDES = ("--old", "jax==9.1", "--new", "jax==9.2", "--cases", 0)
SAVES = """
    assert open("model.ckpt").read() == "trained" and open("data.bin", "rb").read(4) == b"data"
    os.mkdir("run")
    try:
        x = rows() * (2 if os.environ["RELEASE"] == os.environ["CHANGED"] else 1)
        while True:
            x = doubled(x)
    finally:
        open("model.ckpt", "w").write("short run")
        open(os.path.join(os.path.dirname(__file__), "runs.log"), "a").write("ran")
        try:
            open("data.bin", "w")
        except OSError:
            pass
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return index_in(tmp_path_factory.mktemp("index"))


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "model.ckpt").write_text("trained")
    sparse(folder / "data.bin")
    return folder


def run(project, env, *words, script="train.py"):
    done = jaxcomm(
        *words, "--devices", 2, "--json", "-", "--", "python", script, env=env, cwd=project
    )
    return as_run(done.returncode, done.stdout, done.stderr.replace("Traceback (most", "Its"))


@pytest.mark.parametrize(
    ("words", "method", "code"),
    [(("gate", *SIDES), "mount", 0), (("bisect", "--good", 9.1, "--bad", 9.2), "landlock", 1)],
)
def test_no_file_of_the_users_changes(project, index, tmp_path, words, method, code):
    require_guard(method)
    script = write_script(project, SAVES)
    guard = f"from jaxcomm.workspace import folder; folder.best_method = lambda: {method!r}"
    env = index | site(tmp_path, "", guard) | {"CHANGED": "9.2" * code}
    before = contents(project)
    done = run(project, env, *words, "--steps", 2, script=script)
    assert (done.code, contents(project)) == (code, before), done.text
    assert done.text.count("remote stores") == 1
    assert "scratch" not in str(done.report["findings"])


def test_a_gate_that_is_killed_changes_nothing_and_leaves_nothing(project, index, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    script = f"echo short run >model.ckpt; echo >>data.bin; touch {tmp_path}/started; sleep 999"
    command = [sys.executable, "-m", "jaxcomm", "gate", *map(str, SIDES), "--", "sh", "-c", script]
    before = contents(project)
    with subprocess.Popen(command, env=environment(**index, TMPDIR=temporary), cwd=project) as gate:
        wait_for((tmp_path / "started").exists)
        gate.send_signal(signal.SIGKILL)
    wait_for(lambda: not [*temporary.iterdir(), *index["XDG_CACHE_HOME"].glob("jaxcomm/.*")])
    assert contents(project) == before


def test_another_jax_on_the_path_gives_no_verdict(project, index, tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax" / "__init__.py").touch()
    done = run(project, index | {"PYTHONPATH": tmp_path}, "gate", *SIDES)
    assert (done.code, done.report["decision"]) == (2, None)
    assert f"it would import jax from {tmp_path}/jax" in done.report["summary"]


def test_a_script_that_finds_another_jax_gives_no_verdict(project, index):
    write_script(project, "jax.__version__ = '8.0'\ndoubled(rows())")
    done = run(project, index, "gate", *SIDES)
    assert (done.code, "jax 8.0 was imported in place of 9.1" in done.text) == (2, True)


@pytest.mark.parametrize("new", ["jax==9.2", "outer.txt"])
def test_a_version_that_uvs_settings_override_gives_no_verdict(project, index, new):
    (project / "override.txt").write_text("jax==9.1")
    (project / "outer.txt").write_text("-r inner.txt  # all of them\n")
    (project / "inner.txt").write_text("jax==9.2 ; python_version > '3'\n")
    done = run(project, index | {"UV_OVERRIDE": "override.txt"}, "gate", *SIDES, "--new", new)
    assert (done.code, "jax 9.1 in place of jax==9.2" in done.text) == (2, True), done.text


def simple_index(folder, **versions):
    for name, version in versions.items():
        (folder / name).mkdir(parents=True)
        write_wheel(folder / name, name, version, {f"{name}.py": f"print({version!r})"})
        (wheel,) = (folder / name).iterdir()
        (folder / name / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    return folder.as_uri()


def built(tmp_path, env, wanted, modules):
    """Builds an environment as the gate does, and returns the versions that its modules print."""
    source = f"""if True:
        import asyncio, os, pathlib, sys
        sys.path.append({str(tmp_path / "site-packages")!r})
        from jaxcomm.environments.uv import Uv
        building = Uv(sys.executable, lambda: None).build(pathlib.Path(sys.argv[1]), {wanted}, True)
        python = asyncio.run(building).path
        os.execv(python, [python, "-I", "-c", "import {modules}"])
    """
    (work := tmp_path / "work").mkdir()
    own = {"UV_CACHE_DIR": tmp_path / "uv", "UV_NO_CONFIG": 1, "UV_OFFLINE": 1}
    settings = {k: v for k, v in environment().items() if not k.startswith(("PIP_", "UV_"))}
    settings |= {k: str(v) for k, v in ({"PIP_CONFIG_FILE": "/dev/null"} | own | env).items()}
    command = [sys.executable, "-c", source, tmp_path / "env"]
    done = subprocess.run(command, env=settings, cwd=work, capture_output=True, text=True)
    return done.stdout.split() or done.stderr


@pytest.mark.parametrize("setting", ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"])
def test_a_package_of_pips_private_index_is_not_taken_from_uvs(tmp_path, setting):
    private = simple_index(tmp_path / "private", acme="1.0")
    public = simple_index(tmp_path / "public", acme="99.0", jax="9.1")
    env = {setting: private, "UV_DEFAULT_INDEX": public}
    assert built(tmp_path, env, ["jax", "acme"], "jax, acme") == ["9.1", "1.0"]


@pytest.mark.parametrize("order", [1, -1])
def test_among_indexes_without_an_order_the_users_own_version_is_taken(tmp_path, order):
    private = simple_index(tmp_path / "private", acme="1.0")
    public = simple_index(tmp_path / "public", acme="99.0", jax="9.1")
    (info := tmp_path / "site-packages" / "acme-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    env = dict(
        zip(("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"), (private, public)[::order], strict=True)
    )
    assert built(tmp_path, env, ["jax", "acme>=1"], "jax, acme") == ["9.1", "1.0"]


def test_the_index_of_a_requirements_file_comes_before_pips_mirror(tmp_path):
    private = simple_index(tmp_path / "private", acme="1.0")
    (wanted := tmp_path / "requirements.txt").write_text(f"--extra-index-url {private}\njax\nacme")
    env = {"PIP_INDEX_URL": simple_index(tmp_path / "mirror", acme="99.0", jax="9.1")}
    assert built(tmp_path, env, [str(wanted)], "jax, acme") == ["9.1", "1.0"]


def test_a_wheel_that_uvs_settings_override_is_refused(tmp_path):
    simple_index(tmp_path / "own", jax="9.2")
    (tmp_path / "override.txt").write_text("jax==9.1")
    env = {"PIP_INDEX_URL": simple_index(tmp_path / "mirror", jax="9.1")}
    wanted = [f"jax @ {next(tmp_path.glob('own/jax/*.whl')).as_uri()}"]
    said = built(tmp_path, env | {"UV_OVERRIDE": tmp_path / "override.txt"}, wanted, "jax")
    assert "jax 9.1 in place of jax==9.2" in said


def test_behind_pips_mirror_only_a_public_library_that_misfits_is_installed_unasked(tmp_path):
    mirror = simple_index(tmp_path / "mirror", acme="99.0", jax="9.1", distrax="1.0")
    for name in ("acme", "distrax"):
        (info := tmp_path / "site-packages" / f"{name}-2.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 2.0\nRequires-Dist: jax>=10\n")
        (info.parent / f"{name}.py").write_text("print('2.0')")
    env = {"PIP_INDEX_URL": mirror}
    assert built(tmp_path, env, ["jax"], "jax, acme, distrax") == ["9.1", "2.0", "1.0"]


def test_pips_files_are_read_as_pip_reads_them(tmp_path, monkeypatch):
    text = "[global]\nindex_url = https://a\nextra-index-url =\n  https://b\n  https://c\n"
    (tmp_path / "pip.conf").write_text(text + "[install]\nindex-url = https://u:100%25@d\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_NO_INDEX"):
        monkeypatch.delenv(name, raising=False)
    lines = PipSettings.read().as_requirements(True).splitlines()
    assert lines[:2] == ["--extra-index-url https://b", "--extra-index-url https://c"]
    assert "--index-url https://u:100%25@d" in lines
    assert "@d" not in PipSettings.read().as_requirements(False)
