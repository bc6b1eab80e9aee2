"""The manual's commands, examples and links work."""

import re
import shlex
import subprocess
import sys

import pytest

from jaxcomm.cli import user_command
from jaxcomm.cli.commands import make_parser
from jaxcomm.core.causes import CAUSES
from tests.cases import run
from tests.command import LIMIT, ROOT, environment
from tests.stand_ins import cluster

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


def recipe(word):
    return next(block for block in blocks("clusters.md", "sh") if word in block)


def path_with(folder, **scripts):
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:/usr/bin:/bin"


def brief_jaxcomm(options):
    return f'{sys.executable} -m jaxcomm "$@" --platform cpu --only ordinal.executable {options}'


@pytest.mark.parametrize(
    ("launcher", "submit"), [(cluster.slurm, "sbatch --wait"), (cluster.ray, "sh")]
)
@pytest.mark.slow
def test_a_preflight_lets_the_job_start_on_healthy_nodes_only(tmp_path, launcher, submit):
    (tmp_path / "job.sh").write_text(recipe(f"{launcher.__name__} --deadline"))
    with launcher(tmp_path) as space:
        space.env["PATH"] = path_with(
            tmp_path, jaxcomm=brief_jaxcomm("--devices 1 $FAULT"), python="touch trained"
        )
        if launcher is cluster.ray:
            space.env["RAY_ADDRESS"] = space.options[-1]
        planted = space.run(
            f"cd {tmp_path}; FAULT=--inject=zeros,device=1 {submit} job.sh || echo $?"
        )
        assert (planted.split()[-1], (tmp_path / "trained").exists()) == ("1", False)
        space.run(f"cd {tmp_path}; {submit} job.sh")
    assert (tmp_path / "trained").exists()
