"""jaxcomm gate, with the real uv on a folder of made-up releases."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from jaxcomm.verification.workload import Workload
from tests.cases import UNREDUCED, write_case
from tests.command import LIMIT, as_run, environment, jaxcomm, site
from tests.scripts import write_script
from tests.stand_ins.releases import index_in
from tests.test_docs import blocks

NEW = "new = os.environ['RELEASE'] == '9.2'\n"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return index_in(tmp_path_factory.mktemp("index"))


@pytest.fixture
def gate(index, tmp_path):
    def gate(text, *options, old="jax==9.1", new="jax==9.2", timed=False):
        options += () if timed else ("--allow=slower-step", "--allow=slower-compile")
        script = write_script(tmp_path, NEW + text)
        own = ("--old", old, "--new", new, "--cases", 0, "--devices", 2, "--json", "-", *options)
        done = jaxcomm("gate", *own, "--", "python", script, env=index, cwd=tmp_path)
        return as_run(done.returncode, done.stdout, done.stderr.replace("Traceback (most", "Its"))

    return gate


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/opt/bin/python3.12 jobs/train.py --config base.py", "train.py"),
        ("./train.py", "train.py"),
        ("python -m train --config base.py", "your code"),
        ("pytest --ignore tests/slow.py tests", "your code"),
    ],
)
def test_only_the_script_that_runs_is_named(command, name):
    assert Workload(command=command.split()).name == name


def outcome(done):
    return done.code, done.report["decision"], [found["cause"] for found in done.findings]


@pytest.mark.slow
def test_changed_values_fail_it_in_every_output(gate, tmp_path):
    text = "def step(x):\n    return -x if new else x + 0\njax.jit(step)(rows())"
    done = gate(text, "--html", "gate.html", "--junitxml", "gate.xml", "--save", "kept")
    assert outcome(done) == (1, "pin", ["values-changed"]), done.text
    advice = "pin jax==9.1: verify.step changed beyond rounding"
    assert f"FAIL: {advice}" in done.text
    assert advice in (tmp_path / "gate.html").read_text()
    failures = ElementTree.parse(tmp_path / "gate.xml").iter("failure")
    assert [failure.get("message") for failure in failures][1:] == [advice]
    kept = (tmp_path / "kept" / f"verify-{side}.json" for side in ("old", "new"))
    assert "opposite sign" in done.text
    assert "repeated an argument, and now does not" in jaxcomm("compare", *kept).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "decision"), [("1", "workaround"), ("(1 + new)", "pin")])
def test_a_setting_is_advised_only_if_it_restores_the_values(gate, factor, decision):
    text = f"""
if "JAX_THREEFRY_PARTITIONABLE" not in os.environ:
    jax.config.update("jax_threefry_partitionable", new)
given = rows() if {decision == "pin"} else np.ones((4, 2), np.float32)  # one device is enough
jax.jit(lambda x: x + {factor} * jax.random.uniform(jax.random.key(0), x.shape))(given)
"""
    done = gate(text)
    assert outcome(done) == (1, decision, ["values-changed"]), done.text
    assert ("JAX_THREEFRY_PARTITIONABLE=0" in done.report["summary"]) == (decision == "workaround")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected", "words"),
    [
        ("assert not new\ndoubled(rows())", (1, "pin", ["command-failed"]), "on the new side"),
        ("assert new\ndoubled(rows())", (2, None, ["command-failed"]), "on the old side"),
        ("doubled(rows() * np.random.rand())", (2, None, ["not-comparable"]), "two runs of the"),
        ("for _ in '123': unreduced(rows())", (2, None), "went wrong on both sides"),
        ("for _ in range(1 + new): doubled(rows())", (2, None), "were not all compared"),
        (
            "def make(n): return jax.pmap(lambda x: jnp.sort(jnp.tile(x, n)).max())\n"
            "for n in (80_000 if new else 2, 3): make(n)(np.ones((2, 4), np.float32))",
            (1, "pin", ["memory-grew"]),
            "MiB of each device",
        ),
        ("doubled(rows()) * (np.nan if new else 1.5)", (1, "pin"), "an operation gives NaN"),
        (
            "def total(x):\n"
            "    return per_device(lambda x: lax.psum(x.sum(0), 'a') if new else x.sum(0))(x)\n"
            "jax.jit(total)(rows() * (1.1 if new else 1.0))",
            (1, "pin", ["values-changed"]),
            "verify.total changed",
        ),
        ("unreduced(rows())", (0, "upgrade", ["missing-reduction"]), "with 1 warning"),
    ],
)
def test_the_upgrade_is_blamed_only_for_what_it_did(gate, text, expected, words):
    done = gate(text)
    assert outcome(done)[: len(expected)] == expected, done.text
    assert words in done.report["summary"]


@pytest.mark.slow
def test_a_late_change_and_more_memory_are_named_with_the_line_and_drawn(gate, tmp_path):
    text = """
def step(x, bias):
    wide = jnp.sort(jnp.tile(x, (1, 80_000 if new else 2)) * bias, 1)
    return x + 1, wide.max()
step, x = jax.jit(step), rows()
for n in range(9):
    x, loss = step(x, 2.0 if new and n == 6 else 1.0)
"""
    done = gate(text, "--steps", 8, "--html", "a.html", "--markdown", "a.md")
    assert outcome(done)[:2] == (1, "pin"), done.text
    found = {each["cause"]: each for each in done.findings if each["severity"] == "fail"}
    assert set(found) == {"values-changed", "memory-grew"}
    assert "at step 7" in found["values-changed"]["summary"]
    line = (tmp_path / "train.py").read_text().split("    wide =")[0].count("\n") + 1
    assert any("160000]" in x and f"train.py:{line}" in x for x in found["memory-grew"]["evidence"])
    (curve,) = done.report["changes"]["curves"]
    assert (curve["old"][5:], curve["new"][5:]) == ([12, 13, 14], [12, 26, 14])
    assert 'class="bar old"' in (tmp_path / "a.html").read_text()
    assert "**memory-grew**" in (tmp_path / "a.md").read_text()


@pytest.mark.slow
def test_a_slower_step_is_confirmed_by_turns_and_only_warns_on_virtual_devices(gate):
    text = """
def step(x):
    return jax.pure_callback(lambda x: time.sleep(0.5 * new) or x, x, x) + 1
step = jax.jit(step)
for _ in range(2): step(np.ones(4, np.float32))
"""
    done = gate(text, "--allow=slower-compile", timed=True)
    (found,) = (each for each in done.findings if each["cause"] == "slower-step")
    assert (done.code, found["severity"], found["evidence"][1].count(" ms")) == (0, "warn", 4)


@pytest.mark.slow
def test_a_mended_program_is_a_reason_to_upgrade_though_it_changes_later_inputs(gate):
    text = """
def total(x):
    return per_device(lambda x: lax.psum(x.sum(0), "a") if new else x.sum(0))(x)
doubled(rows() + np.asarray(jax.jit(total)(rows())))
"""
    done = gate(text)
    assert outcome(done) == (0, "upgrade", []), done.text
    assert "it mends verify.total" in done.report["summary"]


@pytest.mark.slow
def test_a_case_that_is_newly_wrong_fails_it(index, tmp_path):
    text = UNREDUCED + '\n    os.environ["WRONG"] = "1" * (os.environ["RELEASE"] == "9.2")'
    options = ("--old", "jax==9.1", "--new", "jax==9.2", "--cases", 0, "--json", "-")
    done = jaxcomm("gate", *options, write_case(tmp_path, "total", text), env=index, cwd=tmp_path)
    done = as_run(done.returncode, done.stdout, done.stderr)
    assert outcome(done) == (1, "pin", ["missing-reduction"]), done.text
    assert done.report["summary"] == "pin jax==9.1: verify.total is newly wrong"


@pytest.mark.slow
def test_an_interpreter_is_used_as_it_is(gate, index, tmp_path):
    uv, folder = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "theirs"
    for words in (["venv", "-p", sys.executable, folder], ["pip", "install", "-p", folder, "jax"]):
        subprocess.run([*uv, *words], env=environment(**index), check=True, timeout=LIMIT)
    next(folder.glob("lib/*/site-packages")).joinpath("their_library.py").write_text("")
    before = set(folder.rglob("*"))
    text = "import their_library\ndoubled(rows())"
    done = gate(text, "--platform", "cpu", old=folder, new=folder / "bin" / "python")
    assert outcome(done) == (0, "upgrade", []), done.text
    assert set(folder.rglob("*")) == before


@pytest.mark.slow
def test_the_recipe_for_ci_takes_a_harmless_upgrade_and_leaves_no_environment(tmp_path_factory):
    tmp_path, index = tmp_path_factory.mktemp("ci"), index_in(tmp_path_factory.mktemp("own"))
    (recipe,) = (block for block in blocks("upgrades.md", "sh") if "git show" in block)
    write_script(tmp_path, "def turned(x): return x.T\njax.jit(turned)(rows())")
    (tmp_path / "requirements.txt").write_text("jax==9.1\n")
    setup = f"""
        git init -q; git add .; git -c user.name=a -c user.email=a@example.org commit -qm old
        git update-ref refs/remotes/origin/main HEAD; echo jax==9.2 >requirements.txt
        own="--platform cpu --devices 2 --json -"
        jaxcomm() {{ {sys.executable} -m jaxcomm "$1" $own "${{@:2}}"; }}
    """
    command = ["bash", "-ec", setup + recipe]
    # The sweep's own tests run all of the regression set.
    fewer = "from jaxcomm.sweep.generator import known; known.KNOWN = known.KNOWN[:1]"
    env = environment(**index | site(tmp_path_factory.mktemp("site"), "", fewer))
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=LIMIT
    )
    done = as_run(done.returncode, done.stdout, done.stderr)
    assert outcome(done) == (0, "upgrade", []), done.text
    assert "PASS: upgrade to jax==9.2" in done.text and "no value of train.py changed" in done.text
    assert done.statuses["verify.turned"] == "pass" and len(done.statuses) > 10
    assert "upgrade to jax==9.2" in (tmp_path / "gate.md").read_text()
    assert list(index["XDG_CACHE_HOME"].glob("jaxcomm/.jaxcomm-*")) == []
    decision = ElementTree.parse(tmp_path / "gate.xml").find(".//property[@name='decision']")
    assert decision.get("value") == "upgrade"
    assert "upgrade to jax==9.2" in (tmp_path / "gate.html").read_text()


@pytest.mark.parametrize(
    ("side", "words"), [("jax==9.4", "absent"), (shutil.which("false"), "does not run as a Python")]
)
def test_a_side_that_cannot_be_used_gives_no_verdict(gate, side, words):
    done = gate("", new=side)
    assert outcome(done) == (2, None, ["not-comparable"])
    assert words in done.report["summary"]


@pytest.mark.parametrize("side", ["0.10.2", "old.txt", "/no/python", "old", ""])
def test_a_side_that_is_nothing_gets_one_line(side):
    done = jaxcomm("gate", "--old", side, "--new", "jax", __file__)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "is no Python interpreter" in done.stderr
