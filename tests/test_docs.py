"""The manual's commands, examples and links work."""

import re
import shlex
import subprocess
import sys

import pytest

from jaxcomm.cli import user_command
from jaxcomm.cli.commands import make_parser
from jaxcomm.core.causes import CAUSES
from tests import walkthroughs
from tests.cases import run
from tests.command import LIMIT, ROOT, environment

PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
EVERYTHING = "\n".join(PAGES.values())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[ROOT / "docs" / page], re.S)


def test_every_command_line_is_one_that_jaxcomm_takes():
    lines = re.findall(
        r"jaxcomm ([a-z]+ (?:--|[\w./]+\.\w)[^`#&)\"\n>]*)", EVERYTHING.replace("\\\n", "")
    )
    assert len(lines) > 12
    for line in lines:
        assert make_parser().parse_args(user_command.split(shlex.split(line))[0]).command, line


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
            page = (path.parent / target).resolve() if target else path
            assert page.exists(), (path, target)
            titles = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.M)
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, (path, anchor)


def test_every_cause_is_in_the_manual():
    assert [cause.id for cause in CAUSES if f"`{cause.id}`" not in EVERYTHING] == []


def test_the_example_of_a_case_passes(tmp_path):
    (tmp_path / "example.py").write_text(blocks("verify.md", "python")[0])
    assert run("verify", tmp_path / "example.py").statuses == {"verify.example": "pass"}


def test_the_example_in_python_passes():
    (example,) = blocks("commands.md", "python")
    env = environment(CUDA_VISIBLE_DEVICES="")
    assert subprocess.run([sys.executable, "-c", example], env=env, timeout=LIMIT).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("title", ["Find a bug in a training script", "Gate an upgrade"])
def test_a_walk_through_prints_what_the_manual_shows(tmp_path, title):
    def execute(*words):
        env = environment(CUDA_VISIBLE_DEVICES="", XDG_CACHE_HOME=tmp_path / "cache")
        return subprocess.run(words, env=env, capture_output=True, text=True, timeout=900).stdout

    walkthroughs.follow(title, tmp_path / "work", execute)
