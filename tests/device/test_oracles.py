"""The judgements of values."""

import math

import numpy as np
import pytest

from jaxcomm.device import oracles, payloads
from jaxcomm.device.shards import HostShard

WHOLE = (slice(None),)


def replicated(*rows):
    return {"x": [HostShard(d, WHOLE, np.array(row, np.float32)) for d, row in enumerate(rows)]}


def test_a_mismatch_gives_the_worst_element_by_its_index_in_the_whole_array():
    got = {"x": [HostShard(5, (slice(2, 5),), np.array([2, 4, 9], np.float32))]}
    (wrong,) = oracles.exact(got, {"x": np.arange(5.0)})
    assert (wrong.device, wrong.wrong, wrong.total) == (5, 2, 3)
    assert (wrong.index, wrong.got, wrong.want) == ((4,), "9", "4")


def test_the_sign_of_zero_matters_only_bitwise():
    got, want = replicated([-0.0]), {"x": np.zeros(1, np.float32)}
    assert not oracles.exact(got, want)
    assert oracles.bitwise(got, want)


def test_nan_never_passes():
    got, want = replicated([1, 1], [1, np.nan]), {"x": np.ones(2)}
    assert oracles.exact(got, want) and oracles.within(got, want, 1e9)
    assert oracles.relative_error(got, want) == math.inf


@pytest.mark.parametrize(("rows", "odd"), [((1, 1, 1), []), ((2, 1, 1), [0]), ((1, 2), [0, 1])])
def test_replicas_outvote_each_other(rows, odd):
    wrong = oracles.replicas(replicated(*([value] for value in rows)))
    assert sorted(mismatch.device for mismatch in wrong) == odd


@pytest.mark.parametrize("got", [{}, {"x": []}, {"y": replicated([1])["x"]}, replicated([1, 1])])
def test_comparing_nothing_or_the_wrong_things_is_an_error(got):
    with pytest.raises(ValueError):
        oracles.exact(got, {"x": np.ones(1)})


def test_a_bad_reference_device_cannot_widen_the_bound():
    assert oracles.sharded_bound("float32", math.inf, 64) < 1e-5


@pytest.mark.parametrize("devices", [2, 8, 64])
def test_the_bound_leaves_room_for_a_ring_sum_in_bfloat16(devices):
    from jax.numpy import bfloat16

    parts = np.random.default_rng(0).normal(size=(devices, 100_000)).astype(bfloat16)
    total = parts[0]
    for part in parts[1:]:
        total = total + part
    error = oracles.relative_error(replicated(total), {"x": parts.astype(np.float64).sum(0)})
    assert 0 < error < oracles.sharded_bound("bfloat16", 0.0, devices) / 2


@pytest.mark.parametrize("senders", [1, 2, 3, 64, 256])
def test_any_sum_of_addends_is_exact(senders):
    largest = np.abs(payloads.addends(0, 0, 0, 10_000, senders)).max()
    assert 2**22 < largest * senders <= 2**24
