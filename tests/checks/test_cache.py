"""check --cache."""

import os
from types import SimpleNamespace

import pytest

from jaxcomm.core.errors import UsageError
from jaxcomm.core.node import Machine
from jaxcomm.device.programs import Saved, program_key
from jaxcomm.engine import cache
from tests.command import check

NOT_AGAIN = "The compiler was not tested again"


def cached(folder, *options, **more):
    only = ("--only=shard.shard-map", "--only=collective.permute")
    run = check("--devices", 2, *only, "--cache", folder, *options, **more)
    return run, sorted(id_ for id_, r in run.results.items() if "from the cache" in r["facts"])


@pytest.mark.slow
@pytest.mark.any_jax
def test_a_warm_cache_serves_is_mended_and_hides_no_fault(tmp_path):
    cold, served = cached(tmp_path)
    assert (cold.code, served, NOT_AGAIN in cold.text) == (0, [], False), cold.text
    warm, served = cached(tmp_path, "--seed", 1)
    assert (warm.code, served) == (0, ["collective.permute", "shard.shard-map"]), warm.text
    assert NOT_AGAIN in warm.text
    first, second, third = files = sorted(tmp_path.glob("*/*"))
    whole = [each.read_bytes() for each in files]
    first.write_bytes(whole[0][:-9])
    second.write_bytes(whole[2])
    third.chmod(0o666)
    assert (run := cached(tmp_path))[0].code == 0 and run[1] == []
    bad, served = cached(tmp_path, "--inject=bitflip,device=1", "--no-diagnose")
    assert (bad.code, len(served), list(tmp_path.iterdir())) == (1, 2, []), bad.text


def test_other_software_or_flags_get_another_part_and_old_parts_go(tmp_path):
    def part(versions="1", **settings):
        return cache.part_for(str(tmp_path), Machine(versions={"jax": versions}), settings)

    parts = {part(), part("2"), part(XLA_FLAGS="--a"), part(NVIDIA_TF32_OVERRIDE="0")}
    assert len(parts) == 4 and part(CUDA_VISIBLE_DEVICES="3", SLURM_JOB_ID="7") == part()
    (tmp_path / "theirs").mkdir()
    for each in tmp_path.iterdir():
        os.utime(each, (0, 0))
    kept = part()
    assert {str(each) for each in tmp_path.iterdir()} == {kept, str(tmp_path / "theirs")}


def test_a_program_for_an_a100_never_reaches_an_a800(monkeypatch):
    class Card(SimpleNamespace):
        __hash__ = object.__hash__

    def path(model, function=abs):
        card = Card(id=0, device_kind=model)
        monkeypatch.setattr("jax.local_devices", lambda: [card])
        saved = Saved.of("cache", program_key(function, (), ()), [card])
        return saved and saved.path

    assert path("A100") == path("A100") != path("A800")
    unknown = object()
    assert path("A100", lambda: unknown) is None
    first, second, third = (lambda x: x.real + 1), (lambda x: x.real + 2), (lambda x: x.imag + 1)
    assert len({path("A100", each) for each in (first, second, third)}) == 3


@pytest.mark.parametrize(("mode", "below"), [(0o770, ""), (0o1777, ""), (0o777, "inner")])
def test_a_cache_that_others_can_write_to_is_refused(tmp_path, mode, below):
    (folder := tmp_path / "open").mkdir()
    folder.chmod(mode)
    with pytest.raises(UsageError, match="others can write"):
        cache.part_for(str(folder / below), Machine(), {})


def test_a_new_cache_is_private_under_any_umask(tmp_path):
    before = os.umask(0)
    try:
        assert os.path.isdir(cache.part_for(str(tmp_path / "new/inner"), Machine(), {}))
    finally:
        os.umask(before)
