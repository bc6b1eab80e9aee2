"""Damaged input is refused in one line, or judged; it never ends in a traceback."""

import contextlib
import io
import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxcomm.cli.main import main
from jaxcomm.cluster import relay, rendezvous
from jaxcomm.core import wire
from jaxcomm.core.codec import DecodeError
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Comparison, Mismatch, Phase
from jaxcomm.core.faults import KINDS, parse_fault
from jaxcomm.core.options import Options
from jaxcomm.device import sketch
from jaxcomm.gate.sides import side_of
from tests.command import ROOT

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
SAVED = sorted((ROOT / "tests" / "samples" / "format1").glob("*.json"))
JUNK = st.sampled_from(
    [None, True, -1, 0, 10**400, 1e308, -2.5, "", "\x1b\n", [], [-1], [[9, 9]], {}]
)


def places(value, path=()):
    """Every place in a JSON value, looking only at the start of a list."""
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value[:2])
        if isinstance(value, list)
        else ()
    )
    return [path, *(place for key, item in items for place in places(item, (*path, key)))]


def damaged(data, value):
    *route, last = data.draw(st.sampled_from(places(value)[1:]))
    holder = value
    for key in route:
        holder = holder[key]
    if data.draw(st.integers(0, 5)):
        holder[last] = data.draw(JUNK)
    else:
        del holder[last]
    return value


def command(*arguments):
    out, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        status = main(list(map(str, arguments)))
    assert errors.getvalue().count("\n") <= (status == 2), errors.getvalue()
    assert "\x1b" not in out.getvalue() + errors.getvalue()
    return status


@seeded
@given(st.data(), st.sampled_from(SAVED))
@pytest.mark.slow
def test_reports(tmp_path_factory, data, saved):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(damaged(data, json.loads(saved.read_text()))))
    options = ("json", "html", "junitxml", "markdown", "prometheus")
    formats = [f"--{option}=/dev/null" for option in options]
    for arguments in (
        ("report", path, *formats),
        ("report", path, saved),
        ("compare", saved, path),
    ):
        assert command(*arguments) in (0, 1, 2)


@seeded
@given(
    st.lists(
        st.binary(max_size=40)
        | st.sampled_from(
            [b"\n", b"3: ", b'{"log": ', b"Xid 79", b"NCCL WARN ", b"\xff\xfe", b"\x1f\x8b"]
        )
    )
)
def test_logs(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "damaged.log"
    path.write_bytes(b"".join(pieces))
    assert command("explain", path) in (0, 1, 2)


@seeded
@given(st.data())
def test_messages_of_workers_and_agents(data):
    wrong = Comparison("x", "exact", (0,), (Mismatch("x", 0, 1, 2, (0,), "1", "2"),), 1.0, 2.0)
    messages = [wrong, Phase("a", "run", (1,)), relay.State(1, 0, True, False)]
    message = data.draw(st.sampled_from(messages))
    line = json.dumps(damaged(data, json.loads(wire.dump(message)))).encode()
    with contextlib.suppress(DecodeError):
        loaded = wire.load(line[: data.draw(st.sampled_from([len(line), 20]))], wire.Message)
        assert wire.load(wire.dump(loaded), wire.Message) == loaded


@seeded
@given(
    st.lists(
        st.sampled_from(
            [*KINDS, ",", "device=", "link=", "1", "-", "2", "unless=", "A", "=", "\n", "\u0663"]
        ),
        max_size=9,
    )
)
def test_fault_specifications(pieces):
    with contextlib.suppress(UsageError):
        fault = parse_fault("".join(pieces))
        assert parse_fault(str(fault)) == fault


TICKETS = [
    path.read_bytes().splitlines(keepends=True)
    for path in sorted((ROOT / "tests" / "samples" / "tickets").iterdir())
]


@seeded
@given(st.data(), st.lists(st.sampled_from(TICKETS), min_size=1, max_size=2))
def test_tickets(tmp_path_factory, data, outputs):
    lines = [line for output in outputs for line in output]
    for _ in range(data.draw(st.integers(1, 4))):
        at, column = data.draw(st.integers(0, len(lines) - 1)), data.draw(st.integers(0, 90))
        junk = data.draw(st.sampled_from([*lines[:40], b"", b"9" * 5000, b"|", b"\x1b", b"\xb2"]))
        lines[at] = lines[at][:column] + junk + lines[at][column + data.draw(st.integers(0, 90)) :]
    path = tmp_path_factory.getbasetemp() / "ticket.txt"
    path.write_bytes(b"".join(lines))
    assert command("inventory", "--from", path) in (0, 1, 2)


@seeded
@given(st.data())
def test_kept_values(tmp_path_factory, data):
    report = json.loads(next(path for path in SAVED if path.stem == "verify").read_text())
    leaves = [
        asdict(sketch.kept(name, np.arange(50.0) * step, is_input=name == "x", step=step))
        for step, name in enumerate("xy", 1)
    ]
    old, new = (tmp_path_factory.getbasetemp() / name for name in ("old.json", "new.json"))
    report["results"][0]["values"] = leaves
    old.write_text(json.dumps(report))
    leaf = data.draw(st.sampled_from(leaves))
    leaf["digest"] = "another"
    for key in data.draw(st.sets(st.sampled_from(sorted(leaf)), max_size=2)):
        leaf[key] = data.draw(JUNK | st.sampled_from(["AAAA", "AADAfw==", "3x", "2 nan"]))
    new.write_text(json.dumps(report))
    assert {command("compare", old, new), command("compare", new, old)} <= {0, 1, 2}


WORDS = st.lists(
    st.sampled_from([*"[],-:./@=1 \n\0\u0663", "a", "02", "9" * 5000, "99999", "localhost", "jax"]),
    max_size=9,
).map("".join)


@seeded
@given(
    st.dictionaries(
        st.sampled_from(["NNODES", "RANK", "MASTER_ADDR", "MASTER_PORT", "SLURM_STEP_NODELIST"]),
        WORDS,
        max_size=2,
    )
)
@example({"SLURM_STEP_NODELIST": "a[1-99999][1-99999]"})
@example({"SLURM_STEP_NODELIST": f"a[{'9' * 5000}]"})
def test_the_variables_of_a_launcher(changes):
    environment = {"NNODES": "2", "RANK": "1", "MASTER_ADDR": "localhost", **changes}
    with contextlib.suppress(UsageError):
        found = rendezvous.find(Options(), environment, 1)
        assert found.rank < len(found.names)
        assert (found.is_on_loopback, 0 < found.port < 65536) == (True, True)


@seeded
@given(WORDS.filter(lambda text: "\0" not in text))  # which no argument can hold
def test_the_sides_of_a_gate(text):
    with contextlib.suppress(UsageError):
        assert side_of("old", text).given == text
