"""Checks between processes, over gloo."""

import contextlib
import ipaddress
import time

import psutil
import pytest

from jaxcomm.core.faults import VALUE_KINDS
from tests.command import Background, as_run, check, jaxcomm, site


@pytest.mark.slow
def test_each_damage_on_a_link_is_caught_and_pinned_on_that_link():
    links = [(0, 1), (2, 3), (4, 5), (0, 2), (1, 4), (3, 5), (0, 5)]
    faults = [
        f"--inject={kind},link={a}-{b}" for kind, (a, b) in zip(VALUE_KINDS, links, strict=True)
    ]
    run = check("--devices", 6, "--level", "full", "--only", "p2p.*", "--no-diagnose", *faults)
    assert run.code == 1
    assert sorted(tuple(link) for f in run.findings for link in f["links"]) == sorted(links)


@pytest.mark.parametrize("only", ["collective.processes-xla", "reshard.send", "pipeline.1f1b"])
def test_a_fault_between_processes_is_caught(only):
    fault = "drop-reduce" if only.startswith("collective") else "bitflip"
    run = check("--devices", 2, "--only", only, "--no-diagnose", "--inject", f"{fault},link=0-1")
    assert (run.code, run.statuses[only], run.findings[0]["cause"]) == (1, "fail", "wrong-result")


def test_ranks_that_are_about_to_run_different_operations_stop_first(tmp_path):
    skew = """
        import os, sys

        def skew():
            import jax
            from jaxcomm.device import payloads
            payloads.large_words = lambda *_: 2048 + jax.process_index()

        os.register_at_fork(after_in_child=skew)
    """
    run = check("--devices", 2, "--only", "p2p.*", env=site(tmp_path, skew))
    assert (run.code, run.blamed) == (1, [("collective-mismatch", [], [])])
    assert "the ranks are in different operations" in run.text


@pytest.mark.slow
def test_runs_at_once_do_not_collide_and_keep_to_loopback():
    options = ("--devices", 2, "--only", "p2p.*")
    proxied = {"http_proxy": "http://127.0.0.1:1", "grpc_proxy": "http://127.0.0.1:1"}
    addresses = set()
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Background(*options, env=proxied)) for _ in range(4)]
        while alive := [job for job in jobs if job.process.poll() is None]:
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(alive[0].process.pid).children(recursive=True):
                    for socket in process.net_connections("inet"):
                        addresses |= {end.ip for end in (socket.laddr, socket.raddr) if end}
            time.sleep(0.05)
        assert [job.finish().code for job in jobs] == [0] * 4
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)


def bandwidth(*arguments):
    done = jaxcomm("bandwidth", "--platform", "cpu", "--json", "-", *arguments)
    return as_run(done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize(("devices", "floor", "code"), [(2, 1e-6, 0), (2, 1e6, 1), (1, 1e-6, 2)])
@pytest.mark.slow
def test_bandwidth_fails_under_the_floor_and_cannot_pass_without_a_figure(devices, floor, code):
    options = ("--only", "collective.timed-xla", "-e", "1K", "--min-busbw", floor)
    run = bandwidth("--devices", devices, *options)
    causes = [[], ["slow"], ["not-measured"]][code]
    assert (run.code, [found["cause"] for found in run.findings]) == (code, causes)


@pytest.mark.slow
def test_bandwidth_has_the_sizes_columns_and_formulas_of_nccl_tests():
    run = bandwidth("--devices", 3, "-b", "3K", "-e", "48K", "-f", 16, "-n", 3, "-w", 0)
    # On a busy machine, any link may seem slow in three short runs.
    assert (run.code, [each for each in run.findings if each["cause"] != "slow"]) == (0, [])
    factors = {"all-reduce": 4 / 3, "broadcast": 1, "send": 1}
    rows = run.report["measurements"]
    for row in rows:
        assert row["algbw"] == pytest.approx(row["size"] / row["seconds"] / 1e9)
        assert row["busbw"] == pytest.approx(row["algbw"] * factors.get(row["operation"], 2 / 3))
    assert [row["size"] for row in rows if row["operation"] == "all-gather"] == [3072, 49152] * 2
    sends = {(row["path"], *row["devices"]) for row in rows if row["operation"] == "send"}
    assert len(sends) == 3 * 6
    assert "virtual CPU devices, and say nothing of any GPU" in run.text
    assert "size count type redop root time algbw busbw #wrong" in " ".join(run.text.split())


@pytest.mark.slow
def test_bandwidth_names_a_slow_link_and_checks_values():
    faults = ("--inject", "slow,link=1-2", "--inject", "bitflip,link=0-3")
    run = bandwidth("--devices", 4, "--only", "p2p.*", "-e", "1M", "-n", 8, *faults)
    assert (run.code, run.blamed) == (1, [("wrong-result", [], [[0, 3]]), ("slow", [], [[1, 2]])])
