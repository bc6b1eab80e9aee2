"""A saved report gives away no argument, and still shows changes."""

import json
import tempfile
from dataclasses import replace

import numpy as np
import pytest

from jaxcomm.core.report import Report, Result
from jaxcomm.core.values import unpacked
from jaxcomm.device import sketch
from jaxcomm.reports import compare
from jaxcomm.reports.saved import read_report
from tests.scripts import verify, write_script

W = np.random.default_rng(0).standard_normal(1000, np.float32)
IDS = np.arange(8, dtype=np.int32) * 1111 + 7700123
USUAL = {"w": W, "ids": IDS, "rate": np.float32(0.37), "age": np.int32(41)}


def report(results, keep=sketch.of_the_user, **changes):
    leaves = [keep(name, x, is_input=True) for name, x in (USUAL | changes).items()]
    leaves += [keep(name, x, 1e-6) for name, x in results.items()]
    result = Result("verify.step", "pass", comparisons={"exact": 1}, values=tuple(leaves))
    return Report(command="verify", verdict="pass", results=(result,))


def saved(whole):
    with tempfile.NamedTemporaryFile("w") as file:
        print(whole.to_json(), file=file, flush=True)
        return read_report(file.name)


def numbers_in(leaves):
    found = [each["norm"] for each in leaves]
    for each in leaves:
        found += unpacked(each["sketch"], each["norm"]) + unpacked(each["noise"], each["norm"])
    return np.abs(found)


def test_nothing_is_kept_from_which_an_argument_could_be_read_or_guessed():
    padded, labels = np.pad(IDS, 5000), np.float32(W > 0)
    results = {
        "loss": np.float32(2.5),
        "same": IDS,
        "age again": USUAL["age"],
        "cast": 1.0 * IDS,
        "doubled": 2 * W[:8],
    }
    values = report(results, padded=padded, labels=labels).to_dict()["results"][0]["values"]
    kept = {each["name"]: len(unpacked(each["sketch"], 1)) for each in values if each["sketch"]}
    assert kept == {"w": 32, "loss": 1, "doubled": 1}
    assert 2.5 in numbers_in(values)
    assert not np.isclose(numbers_in(values)[:, None], [*IDS, 0.37, 41], rtol=1e-6).any()
    assert sketch.digest(USUAL["age"])[:4] not in json.dumps(values)


def of_an_earlier_release(*results, **changes):
    return saved(report(*results, keep=sketch.kept, **changes))


@pytest.mark.parametrize("old", [lambda x: saved(report(x)), of_an_earlier_release])
@pytest.mark.parametrize("new", [saved, lambda whole: whole])
@pytest.mark.parametrize(
    ("bias", "changes", "kind", "said"),
    [
        (W[:8], {}, "identical", ""),
        (np.nextafter(W[:8], np.float32(9)), {}, "changed within rounding", ""),
        (W[7::-1], {}, "changed beyond rounding", "its inputs did not change"),
        (W[:8] * 1.001, {"ids": IDS + 1}, "changed beyond rounding", "its inputs changed: ids"),
        (-W[:8], {"rate": np.float32(0.5)}, "changed beyond rounding", "its inputs changed: rate"),
    ],
)
def test_saved_reports_old_and_new_still_compare(old, new, bias, changes, kind, said):
    compared = compare.compare(old({"bias": W[:8]}), new(report({"bias": bias}, **changes)), False)
    assert compared.changes.results[0].kind == kind
    assert said in str(compared.findings) and "0.37" not in str(compared.findings)


def test_a_result_that_only_repeats_a_changed_argument_is_not_called_unchanged():
    old, new = (saved(report({"same": ids}, ids=ids)) for ids in (IDS, IDS + 1))
    assert compare.compare(old, new, False).changes.results[0].kind == "values not compared"


def test_where_all_arguments_are_small_no_digest_of_them_is_kept():
    small = {"w": np.int32([37, 81]), "ids": np.int32(5)}
    old, new = (saved(report({"loss": np.float32(x)}, **small)) for x in (1, 2))
    assert [leaf.digest for leaf in old.results[0].values if leaf.is_input] == [""] * 4
    (found,) = compare.compare(old, new, False).findings
    assert found.summary.endswith("went from 1 to 2; the computation or its inputs changed")


def test_saving_again_loses_no_more():
    once = saved(report({"bias": W[:8]}))
    assert saved(replace(once)) == once


@pytest.mark.slow
def test_a_scripts_batch_cannot_be_read_back(tmp_path):
    text = """
        ids = jax.device_put(np.int32([7700123, 7701234]), rows().sharding)
        jax.jit(lambda ids, salary, x: (x.mean(), ids, salary * x))(ids, 81250.0, rows())
    """
    (result,) = verify(write_script(tmp_path, text), "--devices", 2).results.values()
    numbers = numbers_in(result["values"])
    assert 3.5 in numbers
    assert not np.isclose(numbers[:, None], [7700123, 7701234, 81250], rtol=1e-4).any()
