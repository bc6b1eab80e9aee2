"""A secret in a command's options reaches no output, wherever it stands and however it is spelt."""

import html
import json
import re
import shlex
import sys
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxcomm.cli.output import _rendered
from jaxcomm.core import conclusion, redaction
from jaxcomm.core.causes import finding
from jaxcomm.core.node import Machine
from jaxcomm.core.report import Result
from jaxcomm.reports.render import lines
from tests.command import jaxcomm
from tests.reports.test_formats import outputs

MARK = "Zq7x"
NAMES = st.builds(
    lambda owner, kind, sign, case: case(sign.join([*owner, *kind])),
    st.sampled_from([[], ["wandb"], ["hf", "hub"]]),
    st.sampled_from(["key", "api key", "token", "password", "pwd", "secret", "auth"]).map(
        str.split
    ),
    st.sampled_from(["-", "_", "."]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
AROUND = st.text("ab01 -_=,:;'\"\\$/@#&é", max_size=4)
SECRETS = st.builds(lambda *parts: MARK.join(parts), AROUND, AROUND, AROUND)
SPELLINGS = ["--{}={}", "--{}\0{}", "-{}\0{}", "{}={}", "+{}={}", "--set\0{}={}", "--set={}={}"]
SPELLINGS += ["{}\0{}", "--export=ALL,{}={}", "--launcher-arg=--{}\0--launcher-arg={}"]
SPELLINGS += [
    "--args=--{},{}",
    "--args=--{}\0{}",
    "--{}s\0first\0{}",
    "--conn=Server=a;{}={};Uid=b",
]
SPELLINGS += ['--config\0{{"a": {{"{}": "{}"}}}}', "a={{{}:{}}}", "--url=https://a/b?c=1&{}={}"]
OTHERS = st.lists(st.sampled_from(["-v", "--steps", "3", "--use-token", "a.py", "--", "x y"]))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(NAMES, SECRETS, st.sampled_from(SPELLINGS), OTHERS, OTHERS, st.integers(0, 2))
def test_a_secret_in_any_position_and_spelling_reaches_no_output(
    name, secret, spelling, before, after, shells
):
    if spelling.startswith(("--export", "--set=")):
        secret = secret.replace(",", "")  # which would begin the list's next setting
    elif not spelling.endswith("{}"):
        secret = re.sub(r"[\s,;&'\"\\]", "", secret)  # or the structure would be another
    assume(not ("{}s" in spelling and name.lower().endswith(("pwd", "auth"))))
    words = ["python", *before, *spelling.format(name, secret).split("\0"), *after]
    for _ in range(shells):
        words = ["sh", "-c", shlex.join(words)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(redaction, "_of_commands", set())
        redaction.remember_secrets_of(words)
        printed = (f"no login with {secret}", repr([secret]), json.dumps(secret))
        rerun = shlex.join(["jaxcomm", "verify", "--", *words])
        found = finding("command-failed", printed[0], evidence=printed, rerun=rerun)
        results = [Result("verify.command", "error", printed[0])]
        asked = conclusion.Invocation.now("verify")
        report = conclusion.conclude(asked, Machine(), results, [replace(found)])
    forms = ("json", "html", "junitxml", "markdown", "prometheus", "summary")
    texts = [_rendered(report, form) for form in forms]
    assert MARK not in html.unescape(str([texts, list(lines.conclusion(report))]))


@pytest.mark.parametrize(
    "line",
    [
        "python train.py --max-tokens 512 --key-file a.pem --tokenizer t5 --use-auth-token --lr 3",
        "python keys.py tests/test_token.py::test_a --num_key_value_heads=8 --prng_key=3 -k token",
        "sh -c 'HF_TOKEN=$HF_TOKEN python a.py --eos-token x' --token=false",
    ],
)
def test_a_command_without_secrets_stays_as_it_is(line):
    assert redaction.redacted(finding("hang", "", rerun=line)).rerun == line


def test_only_the_secret_goes_from_a_shell_script():
    found = finding("hang", "", rerun="sh -c 'A_KEY=1234 python a.py --token x1; b' --key 7 -v")
    shown = "sh -c 'A_KEY=REDACTED python a.py --token REDACTED; b' --key REDACTED -v"
    assert redaction.redacted(found).rerun == shown


def test_the_real_command_shows_none_even_if_the_script_prints_them(tmp_path):
    words = ["--api-key", "first", "--password", "error", "--wandb_key=third", "wandb.key=4 4th"]
    script = "import sys; sys.exit(' '.join(reversed(sys.argv[1:])))"
    command = ("--json", tmp_path / "r.json", "--", sys.executable, "-c", script, *words)
    done = jaxcomm("verify", *outputs(tmp_path), *command)
    text = done.stdout + "".join(path.read_text() for path in tmp_path.iterdir())
    assert [each for each in ("first", "third", "4th", "error --pass") if each in text] == []
    assert (done.returncode, json.loads((tmp_path / "r.json").read_text())["verdict"]) == (
        2,
        "error",
    )
