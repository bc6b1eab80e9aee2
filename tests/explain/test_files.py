"""Archives, and files that cannot be read."""

import bz2
import contextlib
import gzip
import io
import random
import tarfile
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxcomm.core.errors import UsageError
from jaxcomm.explain import unpacking
from jaxcomm.explain.reading import scan_files
from jaxcomm.explain.report import explain
from tests.explain.reading import run

HEALTHY = b"step 1 loss 2.5\n"
FAILED = b"NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.\n"
NOISE = random.Random(0).randbytes(4000)


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def tarred(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


PACKERS = [zipped, tarred, lambda m: tarred(m, "w:gz"), lambda m: tarred(m, "w:xz")]


def verdict_on(folder, data):
    (folder / "healthy.log").write_bytes(HEALTHY)
    (folder / "other").write_bytes(data)
    return explain(scan_files([str(folder)]))


@pytest.mark.parametrize("pack", PACKERS)
def test_the_members_of_an_archive_are_logs_of_their_own(tmp_path, pack):
    healthy = {"0.log": HEALTHY, "empty.log": b"", "__MACOSX/._0.log": NOISE}
    assert verdict_on(tmp_path, pack(healthy)).verdict == "pass"
    (found,) = verdict_on(
        tmp_path, pack({**healthy, "../1.log.gz": gzip.compress(FAILED)})
    ).findings
    assert found.evidence[0].startswith(f"{tmp_path}/other/../1.log.gz, line 1: NVRM")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (NOISE, "binary"),
        (b"\x28\xb5\x2f\xfd" + FAILED, "binary"),
        (gzip.compress(HEALTHY * 99)[:-6], "after line 99"),
        (gzip.compress(HEALTHY)[:11], "ended before"),
        (zipped({"0.log": FAILED})[:-30], "not a zip file"),
        (zipped({"0.log": HEALTHY, "1.log": NOISE}), "1.log: it is a binary"),
        (zipped({"in.tar": tarred({"0.log": FAILED})}), "inside another"),
        (tarred({"0.log": HEALTHY, "1.log": FAILED})[:1024], "end is missing"),
        (tarred({"0.log": HEALTHY, "1.log": FAILED})[:1540], "unexpected end"),
        (tarred({"0.log": HEALTHY, "1.log": FAILED}).replace(b"1.log", b"2.log"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_no_verdict_beside_a_healthy_log(tmp_path, data, reason):
    report = verdict_on(tmp_path, data)
    assert (report.verdict, report.exit_code) == ("error", 2)
    assert reason in report.not_tested[0]


@pytest.mark.parametrize("limit", ["MOST_MEMBERS", "MOST_BYTES"])
def test_an_archive_beyond_a_limit_is_no_verdict(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(unpacking, limit, 20)
    report = verdict_on(tmp_path, zipped({f"{n}.log": HEALTHY for n in range(30)}))
    assert report.verdict == "error" and "more than" in report.not_tested[0]


def long_name(kind):
    head = tarfile.TarInfo("././@LongLink")
    head.type, head.size = kind, 256 << 20
    name = gzip.compress(b"a" * (1 << 20)) * 256
    return gzip.compress(head.tobuf(tarfile.GNU_FORMAT)) + name + gzip.compress(tarred({"x": b""}))


def huge_member(name):
    head = tarfile.TarInfo(name)
    head.size = 5 << 30
    return bz2.compress(head.tobuf()) + bz2.compress(bytes(1 << 20)) * 5200


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: long_name(tarfile.GNUTYPE_LONGNAME), "more than 4,096 characters"),
        (lambda: long_name(tarfile.XHDTYPE), "more than 4,096 characters"),
        (lambda: zipped({"a" * 5000: HEALTHY}), "more than 4,096 characters"),
        (lambda: tarred({"a" * 5000: HEALTHY}), "more than 4,096 characters"),
        (lambda: bz2.compress(bytes(1 << 20)) * 100_000, "more than 500 times its size"),
        (lambda: tarred({"a.gz": bz2.compress(bytes(1 << 20)) * 5000}), "500 times its size"),
        (lambda: huge_member("._passed_over"), "more than 500 times its size"),
    ],
)
def test_a_small_file_that_holds_too_much_is_refused_early(tmp_path, monkeypatch, make, reason):
    unpacked, spend = [], unpacking._Budget.spend
    monkeypatch.setattr(unpacking, "FREE_BYTES", 1 << 24)
    monkeypatch.setattr(unpacking._Budget, "spend", lambda b, n: (unpacked.append(n), spend(b, n)))
    report = verdict_on(tmp_path, make())
    assert report.verdict == "error" and reason in report.not_tested[0]
    assert len(report.not_tested[0]) < 300 and sum(unpacked) < 1 << 25


def test_the_command_keeps_a_cause_beside_a_file_that_it_cannot_read(tmp_path):
    (tmp_path / "ok.zip").write_bytes(zipped({"0.log": HEALTHY}))
    (tmp_path / "bad.tgz").write_bytes(tarred({"0.log": FAILED}, "w:gz"))
    (tmp_path / "core").write_bytes(NOISE)
    unsure = run(tmp_path / "ok.zip", tmp_path / "core")
    assert unsure.code == 2 and "core: it is a binary file" in unsure.text
    assert run(tmp_path).code == 1


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(pack=st.sampled_from(PACKERS), at=st.integers(0, 2500), junk=st.binary(max_size=6))
def test_a_damaged_archive_raises_nothing_but_a_usage_error(tmp_path_factory, pack, at, junk):
    data = pack({"0.log": HEALTHY * 9, "1.log": FAILED})
    at %= len(data)
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(data[:at] + (junk + data[at + len(junk) :] if junk else b""))
    with contextlib.suppress(UsageError):
        verdict = explain(scan_files([str(path)])).verdict
        # A plain tar, the first bytes and the directory of a zip have no checksum to show damage.
        in_directory = pack is zipped and at >= data.index(b"PK\1\2")
        assert verdict != "pass" or pack is tarred or in_directory or at < 6
