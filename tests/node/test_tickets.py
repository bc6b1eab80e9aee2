"""jaxcomm inventory --from, on what people paste into tickets."""

import html
import json
import random
import re
import textwrap
import time

import pytest

from jaxcomm.core.conclusion import Invocation
from jaxcomm.core.node import Gpu, GpuProcess, MigSlice
from jaxcomm.node.run import report_of
from jaxcomm.node.tickets import smi
from tests.command import ROOT, inventory, jaxcomm
from tests.stand_ins.nodes import uuid

FOLDER = ROOT / "tests" / "samples" / "tickets"
TEXTS = {path.stem: path.read_text() for path in sorted(FOLDER.iterdir())}
H100 = "NVIDIA H100 80GB HBM3"
LIST = "".join(f"GPU {n}: {H100} (UUID: {uuid(n)})\n" for n in range(2))
TABLE, CUT, INFO = (TEXTS[n] for n in ("table_mixed", "table_names_cut_short", "environment_info"))
MIXED = ("mixed-gpu-models", "warn")
OLD = ("driver-too-old", "warn")


def judge(text):
    return report_of(Invocation("inventory"), smi.parse(text.encode()))


def found(text):
    findings = judge(text).findings
    return [(f.cause, f.severity, *f.devices) for f in findings if f.severity != "info"]


def status(text, check):
    return next(result.status for result in judge(text).results if result.id == check)


def row(index, name=H100, ecc="0", sensors="N/A   35C    P0    70W / 700W", total=81559):
    return (
        f"|   {index}  {name}   On  | 00000000:1{index}:00.0 Off |   {ecc} |\n"
        f"| {sensors} |  0MiB / {total}MiB |   0%   Default |\n+-------+-------+-------+\n"
    )


ANSWERS = {
    "dram_column": (2, [("ecc-error", "fail", 1)]),
    "environment_info": (
        3,
        [("ecc-error", "fail", 1), ("gpu-busy", "warn", 1), ("mig-enabled", "warn", 2)],
    ),
    "inforom": (2, [("inforom-corrupted", "warn")]),
    "list_masked_uuids": (2, [MIXED]),
    "list_on_one_line": (2, [MIXED]),
    "list_then_query": (2, [("ecc-error", "fail", 1)]),
    "odd_uuid": (2, [MIXED]),
    "query_full": (
        2,
        [
            ("ecc-error", "fail", 1),
            ("gpu-reading-failed", "warn", 1),
            ("gpu-busy", "warn", 0),
            ("gpu-throttled", "warn", 0),
            ("mig-enabled", "warn", 0),
        ],
    ),
    "query_old": (1, [("ecc-error", "fail", 0), OLD]),
    "query_text_mixed": (2, [MIXED]),
    "seven_of_eight": (7, [("missing-gpu", "fail")]),
    "table_340": (2, [("compute-prohibited", "fail", 1), OLD, MIXED, ("gpu-busy", "warn", 1)]),
    "table_mixed": (2, [MIXED, ("gpu-busy", "warn", 1)]),
    "table_names_cut_short": (2, [OLD]),
    "table_windows": (1, []),
    "topology": (3, []),
    "topology_switch": (4, [("nvlink-error", "warn", 2)]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_each_sample_gets_its_answer_and_is_understood_whole(name):
    node = smi.parse(TEXTS[name].encode())
    assert (len(node.gpus), found(TEXTS[name])) == ANSWERS[name]
    assert node.saved.unread == ()


def each_line(change):
    return lambda text: "".join(f"{change(n, line)}\n" for n, line in enumerate(text.splitlines()))


ANY_FORM = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").replace("...", "\u2026"),
    "collapsed": lambda text: re.sub(r"[ \t]+", " ", text),
    "double-spaced": lambda text: text.replace("\n", "\n\n"),
    "indented": lambda text: textwrap.indent(text, "    "),
    "quoted": lambda text: textwrap.indent(f"```console\n{text}```\n", "> > "),
    "prose": lambda text: f"Hi, my 2 GPUs hang.\nName, as asked:\n{text}\nThanks, Sam\n",
    "twice": lambda text: text + text,
    "time stamps": each_line(lambda n, line: f"2025-06-02T09:00:{n:02}.123Z {line}"),
    "compose": each_line(lambda n, line: f"train-1  | {line}"),
    "pdsh": each_line(lambda n, line: f"gpu7: {line}"),
    "html": lambda text: f"<pre>{html.escape(text)}</pre>".replace("  ", "&nbsp; "),
}
NOT_CSV = {
    "one line": lambda text: " ".join(text.split()),
    "code span": lambda text: f"`{text.strip()}`",
    "srun": lambda text: "".join(f"{n}: {line}\n" for line in text.splitlines() for n in (0, 1)),
}
TABLES = {
    "narrow terminal": each_line(lambda n, line: "\n".join(re.findall(".{1,72}", line))),
    "mail": each_line(lambda n, line: textwrap.fill(line, 60, break_on_hyphens=False)),
    "refilled": lambda text: textwrap.fill(" ".join(text.split()), 70, break_on_hyphens=False),
    "no bars": lambda text: text.replace("|", "\t"),
    "escaped bars": lambda text: text.replace("|", "\\|"),
    "json": json.dumps,
    "comment": each_line(lambda n, line: f"# {line}"),
}


@pytest.mark.parametrize("way", [*ANY_FORM, *NOT_CSV, *TABLES])
def test_the_way_of_pasting_changes_no_answer(way):
    paste = (ANY_FORM | NOT_CSV | TABLES)[way]
    for name, text in TEXTS.items():
        if (way in TABLES and "NVIDIA-SMI" not in text) or (way in NOT_CSV and "index, " in text):
            continue
        cards = [
            [(gpu.name, gpu.uuid, gpu.memory_used_mib, gpu.ecc_uncorrected) for gpu in report.gpus]
            for report in (judge(text), judge(paste(text)))
        ]
        assert (cards[1], found(paste(text))) == (cards[0], ANSWERS[name][1]), name


def test_the_facts_of_a_table():
    node = smi.parse(INFO.encode())
    assert (node.driver.version, node.driver.cuda_version) == ("570.133.20", (12, 8))
    assert node.gpus[1] == Gpu(
        H100,
        index=1,
        pci_address="0000:11:00.0",
        memory_total_mib=81559,
        memory_used_mib=61234,
        utilization=100,
        processes=(GpuProcess(39001, "...envs/train/bin/python", 61224),),
        compute_mode="exclusive",
        ecc_enabled=True,
        ecc_uncorrected=12,
        mig_enabled=False,
        temperature=61,
    )
    assert (len(node.gpus[2].mig_slices), node.gpus[2].ecc_uncorrected) == (2, 0)
    assert ("ecc-error", "fail", 2) in found(INFO.replace("| 60      0 |", "| 60      3 |", 1))


def test_the_facts_of_a_query():
    assert smi.parse(TEXTS["query_full"].encode()).gpus[0] == Gpu(
        H100,
        uuid(0),
        index=0,
        pci_address="0000:10:00.0",
        memory_total_mib=81559,
        memory_used_mib=87,
        utilization=7,
        processes=(GpuProcess(40312, "python3", 30),),
        compute_mode="default",
        ecc_enabled=True,
        ecc_corrected=5,
        ecc_uncorrected=0,
        ecc_uncorrected_lifetime=3,
        remapped_rows=3,
        remapped_uncorrectable=2,
        remap_pending=False,
        remap_failed=False,
        beyond_repair=False,
        slowdowns=("thermal slowdown",),
        pcie_generation=4,
        pcie_generation_max=5,
        pcie_width=16,
        pcie_width_max=16,
        pcie_replays=3,
        fabric="complete",
        mig_enabled=True,
        mig_slices=(MigSlice(),),
    )
    (old,) = smi.parse(TEXTS["query_old"].encode()).gpus
    counts = (old.ecc_corrected, old.ecc_uncorrected, old.ecc_uncorrected_lifetime)
    assert (counts, old.retirement_pending) == ((5, 3, 30), True)


def test_the_links_of_a_matrix():
    report = judge(TEXTS["topology"])
    links = {pair.indices: pair.distance for pair in report.gpu_pairs}
    assert links == {(0, 1): "PIX", (0, 2): "SYS", (1, 2): "SYS"}
    assert (report.verdict, report.summary) == (
        "error",
        "GPU health unknown; nothing was tested",
    )
    p2p = "\tGPU0\tGPU1\t\n GPU0\tX\tNS\t\n GPU1\tNS\tX\t\n"
    assert judge(TEXTS["topology"] + p2p).gpu_pairs == report.gpu_pairs
    assert found(TEXTS["topology_switch"].replace("NV16", "NV18")) == []


ECC_OF = (
    "Attached GPUs : 2\nGPU 00000000:11:00.0\n ECC Errors\n Volatile\n DRAM Uncorrectable : 2\n"
)
LOST = "Unable to determine the device handle for GPU{}: Unknown Error\n"
WHOLE_CSV = "name, pcie.link.gen.current, pcie.link.gen.max, utilization.gpu\n"


@pytest.mark.parametrize(
    ("text", "cards", "expected"),
    [
        (row(0) + row(1, ecc="3") + LIST, 2, [("ecc-error", "fail", 1)]),
        (row(0, ecc="3") + row(0), 1, [("ecc-error", "fail", 0)]),
        (LIST + "$ nvidia-smi -q -d ECC -i 1\n" + ECC_OF, 2, [("ecc-error", "fail", 1)]),
        (row(0) + row(1) + ECC_OF, 2, [("ecc-error", "fail", 1)]),
        (LIST + TEXTS["dram_column"].replace("NVIDIA H100", H100), 2, [("ecc-error", "fail", 1)]),
        (
            LIST + "index, ecc.errors.uncorrected.volatile.sram\n0, 0\n1, 2",
            2,
            [("ecc-error", "fail", 1)],
        ),
        (row(0) + row(1) + row(1).replace("|   1 ", "|   0 "), 2, []),  # in a container
        (row(0) + LOST.format("1: 0000:11:00.0"), 2, [("gpu-lost", "fail", 1)]),
        (row(0) + row(1) + LOST.format("0000:10:00.0"), 2, [("gpu-lost", "fail", 0)]),
        (f"{WHOLE_CSV}{H100}, 1, 5, 0 %\n" + row(0).replace(" 0%", "99%"), 1, []),
        (row(0) + f"name\n{H100}\n{H100}\n", 2, []),
        (row(0) + LOST.format("0: 0000:0F:00.0"), 2, [("gpu-lost", "fail", 0)]),
        (ECC_OF.partition("\n")[2] * 2, 1, [("ecc-error", "fail", 0)]),
        (f"name, memory.total\n{H100}, 9 MiB\n\nNVIDIA says so, I think", 1, []),
        ("name, version\nnumpy, 1.26\n" + row(0), 1, []),
        (TABLE[: TABLE.index("4090") + 12], 2, [MIXED]),
        (row(0) + "I ran 3 jobs On 12:30 or so", 1, []),
        (LIST + "GPU 0: RTX 3090\nGPU 1: is the slow one", 2, []),
        (row(0) + "Failed to initialize NVML: Unknown Error", 1, [("driver-unavailable", "fail")]),
    ],
)
def test_outputs_are_joined_card_by_card(text, cards, expected):
    assert (len(judge(text).gpus), found(text)) == (cards, expected)


@pytest.mark.parametrize(
    "text",
    [
        TABLE + CUT,
        TABLE + TABLE.replace("550.54.15", "560.35.03"),
        TABLE + LIST,
        TEXTS["query_old"] + TEXTS["query_old"].replace("K80", "P4").replace(":04:", ":05:"),
        row(0) + row(0).replace(":10:", ":3B:"),
        "".join(f"gpu{n}: {line}\n" for n in (1, 2) for line in TABLE.splitlines()),
        INFO + INFO.replace("gpu7", "gpu8"),
        TEXTS["query_full"] + TEXTS["query_full"].replace("3456ab", "9999ab"),
    ],
)
def test_two_nodes_are_refused(text):
    with pytest.raises(ValueError, match="several nodes"):
        judge(text)


@pytest.mark.parametrize(
    "mask", ["", " (UUID: <redacted>)", " (UUID: GPU-****)", " (UUID: GPU-a034...)", " (UUID: GPU-"]
)
def test_without_uuids_the_masks_go_by_index(mask):
    (mix,) = judge(f"GPU 0: Tesla T4{mask}\nGPU 1: NVIDIA A10G{mask}").findings
    assert "1 x Tesla T4 and 1 x NVIDIA A10G" in mix.summary
    assert mix.advice.endswith("CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1")


def test_text_from_the_file_is_quoted_for_the_shell():
    assert judge(TEXTS["odd_uuid"]).findings[0].advice.endswith("DEVICES='GPU-bb$(id)'")
    assert judge(TEXTS["list_masked_uuids"]).findings[0].advice.endswith("VISIBLE_DEVICES=1")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CUT, "skip"),
        (row(0, "Tesla V100-PCIE..."), "pass"),
        (row(0, "Tesla V100-PCIE...") + row(1, "Tesla T4"), "warn"),
        (row(0, "NVIDIA A100-SXM...", total=40960) + row(1, "NVIDIA A100-SXM..."), "warn"),
        (row(0, "NVIDIA A100-SXM...", total=81251) + row(1, "NVIDIA A100-SXM..."), "skip"),
        (row(0, "NVIDIA H100 80G...") + row(1, "NVIDIA H100 80G...") + LIST, "pass"),
        (row(0, "NVIDIA H100 80G...") + row(1, "NVIDIA H100 80G...") + LIST[:80], "skip"),
        (LIST[: LIST.rindex("GB HBM3")], "skip"),
    ],
)
def test_names_that_are_cut_short_leave_mixing_open(text, expected):
    assert status(text, "mixed.models") == expected


@pytest.mark.parametrize(
    ("text", "severity"),
    [
        (row(0, sensors="ERR!   35C    P0   ERR! / 250W"), "warn"),
        (row(0, sensors="ERR!  ERR! ERR!    N/A  /  N/A"), "fail"),
        (row(0, "ERR!", ecc="ERR!"), "fail"),
        (f"name, fan.speed [%]\n{H100}, [Unknown Error]", "warn"),
        ("index, name\n0, [Unknown Error]", "fail"),
        ("GPU 00000000:11:00.0\n  ECC Mode\n    Current : Unknown Error", "fail"),
        (
            "<nvidia_smi_log><gpu><fan_speed>Unknown Error</fan_speed></gpu></nvidia_smi_log>",
            "warn",
        ),
    ],
)
def test_an_error_in_place_of_a_value_is_a_finding(text, severity):
    assert found(text) == [("gpu-reading-failed", severity, 0)]


def test_mixing_that_is_unknown_is_in_the_verdict():
    text = row(0, "NVIDIA H100 80G...") + row(1, "NVIDIA H100 80G...")
    assert judge(text).summary == "mixing unknown; 1 check passed, 3 skipped"


def test_a_warning_about_an_inforom_is_quoted_and_names_its_card():
    line = TEXTS["inforom"].splitlines()[-1]
    (warning,) = judge(row(0) + row(1) + line).findings
    assert (line in warning.summary, warning.devices) == (True, (1,))


def test_a_count_of_attached_gpus_that_does_not_fit():
    healthy = ECC_OF.replace("able : 2", "able : 0")
    assert found(healthy) == [("missing-gpu", "warn")]
    assert found(f"$ nvidia-smi -q -i 1\n{healthy}") == []
    assert judge(f"$ nvidia-smi -q -i 1\n{healthy}").summary.startswith(
        "health known of only 1 of 2"
    )
    assert ("extra-gpu", "warn") in found(TEXTS["query_text_mixed"].replace(": 2\n", ": 1\n"))


def test_what_was_not_understood_is_named():
    report = judge(f"It hangs at step 3.\n{row(0)}")
    assert report.verdict == "pass"
    assert 'Not understood, so not judged: "It hangs at step 3.".' in report.not_tested
    for line in ("NVRM: Xid (PCI:0000:10:00): 79, pid=1", "DRAM Uncorrectable : 4"):
        (warning,) = judge(row(0) + line).findings
        assert (warning.cause, warning.evidence) == ("not-understood", (f'"{line}"',))
    grepped = f"Product Name : {H100}\nDRAM Uncorrectable : 4\n" * 2
    assert (len(judge(grepped).gpus), found(grepped)) == (2, [("not-understood", "warn")])
    assert (
        "Columns that were not understood: ecc errors."
        in judge(f"name, ECC errors\n{H100}, 3").not_tested
    )
    assert "The table is cut off: more GPUs may follow." in judge(row(0)[:70]).not_tested


def test_a_table_that_is_cut_off_leaves_mixing_open_unless_a_list_closes_it():
    cut = row(0) + row(1)[:70]
    assert judge(cut).summary.startswith("mixing unknown")
    assert status(LIST + cut, "mixed.models") == "pass"


def test_a_lost_card_without_a_number_may_be_in_the_list():
    lost = "Unable to determine the device handle for GPU 0000:0B:00.0: Unknown Error"
    assert any("may be one of those" in gap for gap in judge(LIST + lost).not_tested)
    assert not any("may be one" in gap for gap in judge(row(0) + row(1) + lost).not_tested)


def test_what_jax_says_of_itself():
    assert judge(INFO).versions["jaxlib"] == "0.6.2"
    alone = INFO.partition("$ nvidia-smi")[0]
    assert [gpu.name for gpu in judge(alone).gpus] == [H100, "unknown", "unknown"]
    on_cpu = alone.replace(f"{H100}-3, 3", "cpu-1, 1")
    old = "jax: 0.4.30\njaxlib: 0.4.30\njax.devices (1 total, 1 local): [CpuDevice(id=0)]\n"
    assert found(on_cpu + row(0)) == found(old + row(0)) == [("cpu-fallback", "warn")]
    assert found(f"{on_cpu}JAX_PLATFORMS=cpu\n{row(0)}") == []
    for text in (on_cpu, "No devices were found"):
        assert (judge(text).exit_code, judge(text).summary[:12]) == (2, "no GPU found")


def test_the_command_fails_a_list_that_is_followed_by_errors():
    run = inventory("--from", FOLDER / "list_then_query.txt", "--strict")
    assert (run.code, run.blamed) == (1, [("ecc-error", [1], [])])


def test_the_summary_says_how_little_was_judged():
    done = jaxcomm("inventory", "--from", "-", "--summary", input=LIST)
    assert done.stdout == "jaxcomm PASS: GPU health unknown; 1 check passed, 3 skipped\n"
    done = jaxcomm("inventory", "--summary", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "no GPU" in done.stdout


def test_damage_is_refused_in_one_line_or_judged():
    chance, texts = random.Random(0), list(TEXTS.values())
    for _ in range(250):
        text = chance.choice(texts)
        for _ in range(chance.randint(1, 4)):
            other, at = chance.choice(texts), chance.randrange(len(text) + 1)
            start = chance.randrange(len(other))
            piece = other[start : start + chance.choice([0, 3, 40, 900])]
            text = text[:at] + piece + text[at + chance.choice([0, 1, 20, 500]) :]
        try:
            node = smi.parse(text.encode())
        except ValueError as error:
            assert re.fullmatch(
                r"(it |the XML |line \d|nvidia-smi|.* is not a value).*", str(error)
            )
        else:
            assert report_of(Invocation("inventory"), node).to_json()


def test_no_prefix_of_a_healthy_output_is_accused():
    text = LIST + row(0) + row(1) + TEXTS["topology"].replace("GPU2", "NIC0")
    for end in range(LIST.index("\n"), len(text), 3):
        assert found(text[:end]) == [], text[:end]


@pytest.mark.parametrize(
    "piece", [" ", "\n", "| ", "1 a ", "GPU 0: ", "GPU0 X ", "> ", "Volatile DRAM ", "name, ", "0"]
)
def test_time_grows_with_the_size(piece):
    start = time.process_time()
    smi.parse((TEXTS["query_full"] + piece * (30_000 // len(piece))).encode())
    assert time.process_time() - start < 2


def nvlinks(*cards, name="Tesla V100-SXM2-32GB"):
    """Each card is a string with + for a link that is up, and - for one that is down."""
    text = "$ nvidia-smi nvlink -s\n"
    for number, links in enumerate(cards):
        states = ["25.781 GB/s" if link == "+" else "<inactive>" for link in links]
        none = "NVML: Unable to retrieve NVLink information as all links are inActive\n"
        text += f"GPU {number}: {name} (UUID: {uuid(number)})\n"
        text += "".join(f"\t Link {n}: {state}\n" for n, state in enumerate(states)) or none
    return text


@pytest.mark.parametrize(
    ("text", "at_fault"),
    [
        (nvlinks("++++++", "++-+-+"), [1]),
        (nvlinks("++++++", "++-+-+").replace("\n", " "), [1]),
        (nvlinks("", "++++++", "------"), [0, 2]),
        (nvlinks("++++--", "++++--"), []),
        (nvlinks("++++++", "++++"), [1]),
        (nvlinks("++++++", "++++++").replace("25.781", "12.5", 1), [0]),
        (nvlinks(*["++++--"] * 8, name=H100), list(range(8))),
        (nvlinks(*["++++--"] * 8, name="NVIDIA A800-SXM4-80GB"), []),
        (nvlinks("++++", "++++", "", "----", name="NVIDIA RTX A6000"), []),
    ],
)
def test_a_card_with_fewer_nvlinks_up_than_its_twin_is_named(text, at_fault):
    assert found(text) == [("nvlink-error", "warn", card) for card in at_fault]
    assert "Not understood" not in str(judge(text).not_tested)
