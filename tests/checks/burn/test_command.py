"""jaxcomm burn on virtual CPU devices, with planted faults."""

import pytest

from tests.cases import run
from tests.command import jaxcomm

slow = pytest.mark.slow
PRODUCTS = ("--only", "burn.products")


@slow
def test_healthy_devices_pass_in_every_type_and_the_page_plots_their_speed(tmp_path):
    done = run("burn", "3s", "--devices", 2, "--strict", "--html", tmp_path / "burn.html")
    assert (done.code, set(done.statuses.values())) == (0, {"pass"}), done.text
    runs = done.results["burn.products"]["facts"]["runs"]
    assert set(runs) == {"float32", "bfloat16", "float16", "int8", "float8", "float64"}
    assert "Corruption that is rarer" in done.text
    page = (tmp_path / "burn.html").read_text()
    assert page.count("<polyline") == 2
    assert f"Checked {sum(runs.values()):,} runs: float32, " in page
    assert " MiB or more on each device" in page


@slow
def test_a_device_that_is_seldom_wrong_is_named_with_the_type_the_rate_and_the_time():
    done = run("burn", "3s", "--devices", 2, "--inject", "zeros,device=1,rate=0.3", *PRODUCTS)
    assert (done.code, done.blamed) == (1, [("wrong-result", [1], [])]), done.text
    assert " on device 1: " in done.findings[0]["evidence"][0]
    assert " runs wrong, " in done.findings[0]["evidence"][0]


def test_an_error_in_memory_has_its_place_and_its_bits():
    done = run("burn", "1s", "--devices", 2, "--inject", "bitflip,device=0", "--only", "*.memory")
    assert (done.code, done.blamed) == (1, [("wrong-result", [0], [])]), done.text
    assert "1 word with wrong bits 0x" in done.text
    assert "the first is at byte" in done.text


@slow
@pytest.mark.parametrize(
    ("fault", "only", "blamed"),
    [
        ("hang,device=2", "burn.products", ("hang", [2], [])),
        ("bitflip,link=0-2", "burn.collectives", ("wrong-result", [], [[0, 2]])),
    ],
)
def test_the_culprit_is_named(fault, only, blamed):
    done = run("burn", "2s", "--devices", 3, "--timeout", 5, "--inject", fault, "--only", only)
    assert (done.code, done.blamed) == (1, [blamed]), done.text


def test_a_burn_that_is_cut_short_does_not_pass():
    done = run("burn", "1h", "--devices", 1, "--only", "burn.memory", "--deadline", 3)
    assert (done.code, done.findings[0]["cause"]) == (2, "interrupted")


@pytest.mark.parametrize("words", [("burn",), ("burn", "soon"), ("burn", "0s")])
def test_a_bad_duration_gets_one_line(words):
    done = jaxcomm(*words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
