"""The verdict on a whole run of pytest, from what its tests recorded."""

import sys
from types import SimpleNamespace

import pytest

from jaxcomm.verification import pytest_hooks


@pytest.mark.parametrize(
    ("recorded", "status"),
    [
        ([], 0),
        (["pass verify.step", "warn host.self-test.aot"], 0),
        (["warn host.self-test.aot"], 1),
        (["warn verify.step"], 1),
        (["pass verify.step", "error host.self-test.aot"], 1),
    ],
)
def test_an_allowance_is_no_evidence(monkeypatch, recorded, status):
    monkeypatch.setattr(pytest_hooks, "after_jax", lambda watch: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    plugin, run = pytest_hooks.VerifyInTests([]), SimpleNamespace(exitstatus=0)
    properties = [("jaxcomm-result", each) for each in recorded]
    plugin.pytest_runtest_logreport(SimpleNamespace(user_properties=properties))
    plugin.pytest_sessionfinish(run)
    assert run.exitstatus == status
