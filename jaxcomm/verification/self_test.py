"""Tests that verify works in an interpreter, before its verdicts there are trusted."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from jaxcomm.core.causes import finding
from jaxcomm.core.report import Result
from jaxcomm.diagnosis import evidence
from jaxcomm.engine import environment
from jaxcomm.engine.local import ask_once
from jaxcomm.engine.watch import Watcher
from jaxcomm.verification.cases import Judged
from jaxcomm.verification.events import LostFeature, Observe, SelfTest

STARTUP = str(Path(__file__).with_name("startup"))
_ID = "host.self-test"
_passed: set[tuple[str, str, bool]] = set()


async def self_test(
    python: str, user: Mapping[str, str], watcher: Watcher, watches: bool
) -> list[Judged]:
    """Returns a result for each part of verify that does not work there.

    It runs on no GPU and without the user's settings of JAX and XLA, so it tests only jaxcomm.
    """
    path = [entry for entry in user.get("PYTHONPATH", "").split(os.pathsep) if entry]
    path = [entry for entry in path if os.path.realpath(entry) != os.path.realpath(STARTUP)]
    if (key := (python, os.pathsep.join(path), watches)) in _passed:
        return []
    plain = {n: v for n, v in user.items() if not n.startswith(("JAX_", "XLA_", Observe.VARIABLE))}
    settings = environment.for_workers(plain | {"PYTHONPATH": key[1]}, 2, cpu_only=True)
    quiet, request = watcher.quiet, SelfTest(watches)
    outcome = await ask_once("verification.programs.self_test", request, settings, quiet, python)
    if broke := outcome.breakdown:
        summary = (
            f"jaxcomm does not work with this JAX: its self-test failed {evidence.headline(broke)}"
        )
        found = finding("unsupported-jax", summary, evidence=evidence.own_frames(broke.stack))
        return [] if broke.ending == "interrupted" else [Judged.of(_ID, found)]
    if not (lost := outcome.events_of(LostFeature)):
        _passed.add(key)
    return list(map(_of_a_feature, lost))


def has_failed(tested: Sequence[Judged]) -> bool:
    """Returns whether the self-test failed as a whole, and not just for single features."""
    return any(each.result.id == _ID for each in tested)


def vouched(judged: Sequence[Judged], tested: Sequence[Judged]) -> list[Judged]:
    """Adds the self-test's results. If it has failed, neither a pass nor a failure stands."""
    by_id = {each.result.id: each for each in tested}
    if not (failed := by_id.get(_ID)):
        return [*by_id.values(), *judged]
    ids = [each.result.id for each in judged]
    cause = replace(failed.findings[0], checks=(_ID, *ids))
    unknown = (Judged(Result(id_, "error", "the self-test failed")) for id_ in ids)
    return [replace(failed, findings=(cause,)), *unknown]


def _of_a_feature(lost: LostFeature) -> Judged:
    id_, summary = f"{_ID}.{lost.name}", f"with this JAX, jaxcomm cannot watch what is {lost.words}"
    found = finding("unsupported-jax", summary, evidence=(lost.why,))
    return Judged.of(id_, replace(found, allow_with=f"--allow unsupported-jax:{id_}"))
