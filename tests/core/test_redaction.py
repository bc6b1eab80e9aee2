"""Secrets stay out of every output, harmless values stay in, and shell lines are quoted."""

import shlex
import subprocess
import time
from dataclasses import replace

import pytest

from jaxcomm.core.causes import finding
from jaxcomm.core.naming import mask_of
from jaxcomm.core.node import Gpu
from jaxcomm.core.options import Options
from jaxcomm.core.redaction import redact, redacted
from jaxcomm.core.report import Cure
from jaxcomm.core.text import clip
from jaxcomm.diagnosis.advice import remedies
from jaxcomm.reports.render import html, summary
from tests.command import LIMIT, around_programs, check, jaxcomm
from tests.reports.test_formats import outputs, save
from tests.stand_ins.simulated_nodes import SimulatedNodes, node_report

SECRET = "hunter2xyz"
URL = f"https://me:{SECRET}@store.example/cache"


@pytest.mark.parametrize(
    "text",
    [
        "--export=ALL,HF_TOKEN={},NCCL_DEBUG=INFO",
        "WANDB_API_KEY={} python train.py",
        "export AWS_SECRET_ACCESS_KEY='{}'",
        "environ({{'HF_TOKEN': '{}', 'A': 'b'}})",
        '{{"password":"{}","user":"me"}}',
        '{{"log": "{{\\"api_key\\": \\"{}\\"}}"}}',
        "Namespace(hf_token='{}', steps=3)",
        "train.py --api-key {} --steps 3",
        "db_password: {}",
        "Authorization: Bearer {}",
        "redis://:{}@head:6379",
        "a://u:{0}@one,b://u:{0}@two",
        "me:{}@head:6379",
        "https://store.example/a?token={}&x=1",
        "hang,link=1-2,unless=MY_TOKEN={}",
    ],
)
def test_a_secret_goes_and_the_rest_stays(text):
    assert redact(text.format(SECRET)) == text.format("REDACTED")
    assert redact(text.format("REDACTED")) == text.format("REDACTED")


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("https://me:{}@store.example", "p@ss/w:rd"),
        ('PASSWORD="{}" x', "two words"),
        ("PASSWORD={}", "1234"),
        ("401 for {}.", "hf_" + "aB3" * 12),
        ("https://{}@git.example/a", "0123456789abcdef" * 2),
    ],
)
def test_a_secret_of_an_odd_shape_goes_whole(text, secret):
    assert redact(text.format(secret)) == text.format("REDACTED")


@pytest.mark.parametrize(
    "text",
    [
        "NCCL_IB_PKEY=0x8001 TOKENIZERS_PARALLELISM=false MAX_TOKENS=4096",
        "JAX_LEGACY_PRNG_KEY=error HF_TOKEN_PATH=/run/token HF_TOKEN=$HF_TOKEN HF_TOKEN= next",
        "--xla_disable_hlo_passes=algsimp --xla_dump_hlo_pass_re=spmd",
        "max_tokens=512, eos_token='</s>', use_auth_token=True, key=cuda:local_topology/1",
        "SyntaxError: unexpected token: x; set HF_TOKEN first; KeyError: 'HF_TOKEN'",
        "jaxcomm PASS: 24 checks passed",
        "ssh://git@git.example/a http://store.example:8080/a@v1 http://[::1]:80/a@b",
        "image:tag@sha256:12ab copy-zeros:1,2@1M node1:123:456 [0] NCCL INFO",
        "{'hf_token': '', 'steps': '3'}",
    ],
)
def test_a_harmless_value_is_kept(text):
    assert redact(text) == text


def test_a_secret_of_this_environment_is_known_anywhere(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    monkeypatch.setenv("DB_PASSWORD", "device")
    assert redact(f"device 1 said {SECRET}") == "device 1 said REDACTED"


def test_a_cut_leaves_no_piece_of_a_secret():
    assert all("hun" not in clip(URL, limit) for limit in range(4, len(URL)))


@pytest.mark.parametrize("piece", ["a", "token=", "://a:", 'token="\\', "eyJ-", "a:b,", "--token "])
def test_a_long_line_takes_no_long_time(piece):
    started = time.process_time()
    redact(piece * (32_000 // len(piece)))
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    "words",
    [
        ("--export=ALL,HF_TOKEN={},A=b",),
        ("-x", "HF_TOKEN={}"),
        ("-genv", "HF_TOKEN", "{}", "-n"),
        ("--token", "{}"),
    ],
)
def test_a_rerun_command_keeps_all_but_the_secret(words):
    def command(secret):
        given = tuple(word.format(secret) for word in words)
        return Options(launcher="mpi", launcher_args=given).rerun_command("p2p.nodes", 0)

    found = finding("hang", "", rerun=command("it's a, b"))
    assert redacted(found).rerun == command("REDACTED")


def test_a_clusters_report_has_no_secret_of_its_launcher():
    export = f"--export=ALL,HF_TOKEN={SECRET}"
    report = SimulatedNodes(3, hanging=[(1,)]).check(launcher_args=(export,))
    assert report.findings[0].rerun.endswith("--launcher-arg=--export=ALL,HF_TOKEN=REDACTED")


def everything(folder, done):
    written = (path for path in folder.rglob("*") if path.is_file())
    return done.stdout + done.stderr + "".join(path.read_text() for path in written)


def test_a_run_leaves_no_secret_in_any_output_or_log(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    source = """
        import os
        def around(execute, devices):
            print("logging in with", os.environ["HF_TOKEN"])
            raise RuntimeError("cannot reach " + os.environ["JAX_MY_STORE"])
    """
    env = around_programs(tmp_path, source)
    env.update(HF_TOKEN=f"x-{SECRET}", JAX_MY_STORE=URL, NCCL_MY_STORE=URL)
    chosen = ("--only", "shard.data", "--devices", 2, "--no-diagnose", "--logs", out / "logs")
    run = check(*chosen, *outputs(out), env=env)
    assert run.report["environment"]["NCCL_MY_STORE"] == URL.replace(SECRET, "REDACTED")
    assert "logging in with REDACTED" in run.text
    written = "".join(path.read_text() for path in out.rglob("*") if path.is_file())
    assert SECRET not in f"{run.text} {run.report} {written}"
    # The JSON has the whole stack, and the screen only what is not jaxcomm's own.
    assert "jaxcomm/checks/" in run.results["shard.data"]["breakdowns"][0]["stack"]
    assert "in around" in run.text and "jaxcomm/checks/" not in run.text


@pytest.mark.parametrize("words", ["report a", "report a b c", "compare a b"])
def test_old_reports_lose_their_secrets_when_rendered_again(tmp_path, words):
    out = tmp_path / "out"
    out.mkdir()
    rerun = f"jaxcomm check --launcher-arg=--export=ALL,HF_TOKEN={SECRET}"
    found = finding("hang", URL, evidence=(URL,), rerun=rerun, cure=Cure({"NCCL_A": URL}, True))
    reports = {name: node_report(name) for name in "abc"}
    long_url = f"https://{'u' * 62}:{SECRET}@store.example"
    reports["a"] = replace(
        reports["a"], verdict="fail", findings=(found,), environment={"NCCL_A": long_url}
    )
    paths = dict(zip("abc", save(tmp_path, reports), strict=True))
    given = [paths.get(word, word) for word in words.split()]
    text = everything(out, jaxcomm(*given, *outputs(out), "--json", out / "r.json", "--summary"))
    assert "REDACTED" in text and "hunt" not in text


def test_explain_quotes_no_secret_even_where_it_cuts_a_line(tmp_path):
    error = "RuntimeError: CUDA out of memory."
    cut_after, cut_before = f"{error} {'x' * 348} {URL}", f"{'w' * 300} {URL} {'y' * 80} {error}"
    for line in (f"{error} {URL}", cut_after, f"{cut_before} {'z' * 500}"):
        done = jaxcomm("explain", "-", *outputs(tmp_path), "--json", "-", input=line)
        text = everything(tmp_path, done)
        assert done.returncode == 1 and "REDACTED" in text
        assert "hunt" not in text and "2xyz" not in text


def test_a_refusal_repeats_no_secret():
    done = jaxcomm("check", f"--export=ALL,HF_TOKEN={SECRET}")
    assert done.stderr.endswith("--export=ALL,HF_TOKEN=REDACTED\n")


def test_a_value_in_a_shell_line_stays_a_value():
    odd = "a b;$(echo x)\necho y"
    mask = mask_of([Gpu(ordinal=0)], odd)
    (remedy,) = (each for each in remedies({"NCCL_A": odd}, None) if "your" in each.effect)
    script = f'export {mask}\n{remedy}  # {remedy.effect}\nprintf %s "$CUDA_VISIBLE_DEVICES"'
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=LIMIT)
    assert (done.stdout, done.stderr) == (odd, "")


def test_a_cure_is_quoted_in_every_format():
    found = finding("hang", "", devices=(1,), cure=Cure({"XLA_FLAGS": "--a --b"}, True))
    report = replace(node_report("a"), verdict="fail", findings=(found,))
    assert shlex.split(summary.render(report))[-1] == "XLA_FLAGS=--a --b"
    assert "XLA_FLAGS=&#39;--a --b&#39;" in html.render(report)
