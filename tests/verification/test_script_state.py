"""What a function's Python code changes when it is traced again is undone, or reported."""

import argparse
import collections
import functools
import itertools
import random
import threading

import jax
import numpy as np
import pytest

from jaxcomm.verification.programs.live.state import ScriptState
from tests.scripts import verify, write_script

CALLS = 0


class Model:
    built = 0

    def __init__(self):
        self.rng, self.seen = np.random.RandomState(0), collections.deque()

    def __call__(self, x):
        Model.built += 1
        self.seen.append(self.rng.rand())
        return x


def test_rngs_variables_and_containers_are_restored():
    rng, own, model, count = np.random.default_rng(0), random.Random(0), Model(), 0
    settings, table = argparse.Namespace(step=0, log={"a": []}), np.zeros(2)

    def function(x, scale):
        global CALLS
        nonlocal count
        CALLS, count, settings.step, table[0] = CALLS + 1, count + 1, 1, 1
        settings.log["a"].append(rng.normal() + own.random() + np.random.rand() + random.random())
        return jax.checkpoint(model)(x * scale)

    def observed():
        rngs = rng.bit_generator.state, own.getstate(), random.getstate()
        legacy = model.rng.get_state()[2], np.random.get_state()[1:3]
        return repr((CALLS, count, settings, table, model.seen, Model.built, rngs, legacy))

    before, state = observed(), ScriptState(jax.vmap(functools.partial(function, scale=2)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading, "enumerate", lambda: [threading.current_thread()])
        jax.eval_shape(state.traced_again, np.ones(2))
    assert (observed(), state.has_drawn, state.disturbed) == (before, True, {})


def test_what_cannot_be_restored_is_named(monkeypatch):
    keys, rng, untouched = itertools.count(), np.random.default_rng(0), [1]
    state = ScriptState(lambda: next(keys) + rng.normal() + untouched[0])
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()] * 2)
    state.traced_again()
    assert set(state.disturbed) == {"keys", "rng"}


@pytest.mark.slow
def test_a_scripts_own_generator_goes_on_as_in_a_plain_run(tmp_path):
    text = """
        rng, keys = np.random.default_rng(0), iter(range(99))
        def noisy(x): return lax.pmean(x * (1 + 0 * rng.normal()), "a")
        def keyed(x): return lax.pmean(x + 0 * next(keys), "a")
        for function in (noisy, keyed): jax.pmap(function, "a")(np.ones((2, 3), "f4"))
        print("drawn:", rng.normal())
    """
    done = verify(write_script(tmp_path, text), "--devices", 2)
    assert f"drawn: {np.random.default_rng(0).normal(size=2)[1]}" in done.text
    assert done.statuses == {"verify.noisy": "pass", "verify.keyed": "warn"}, done.text
    assert "[state-changed]" in done.text
