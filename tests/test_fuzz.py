"""Damaged input is refused in one line, or judged; it never ends in a traceback."""

import contextlib
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcomm.cli.main import main
from jaxcomm.cluster import relay
from jaxcomm.core import wire
from jaxcomm.core.codec import DecodeError
from jaxcomm.core.errors import UsageError
from jaxcomm.core.events import Comparison, Mismatch, Phase
from jaxcomm.core.faults import KINDS, parse_fault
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
    formats = [f"--{option}=/dev/null" for option in ("json", "html", "junitxml", "prometheus")]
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
    protocol, message = data.draw(
        st.sampled_from(
            [
                (wire, wrong),
                (wire, Phase("a", "run", (1,))),
                (relay.FROM_AGENT, relay.State(1, 0, True, False)),
            ]
        )
    )
    line = json.dumps(damaged(data, json.loads(protocol.dump(message)))).encode()
    with contextlib.suppress(DecodeError):
        loaded = protocol.load(line[: data.draw(st.sampled_from([len(line), 20]))])
        assert protocol.load(protocol.dump(loaded)) == loaded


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
