"""Rules on the host: made-up PCI trees, packages, settings and limits."""

import re
import struct
from dataclasses import replace

import pytest
from packaging.requirements import Requirement

from jaxcomm.core.events import Backend, Device, Outcome
from jaxcomm.core.node import Driver, Gpu, GpuPair, Host, Node
from jaxcomm.node import host as host_analysis
from jaxcomm.node.devices import Requirements
from jaxcomm.node.rules import vetting
from jaxcomm.node.survey import host as survey_host
from jaxcomm.node.survey.host import pci_gpus
from tests.command import ROOT, check, inventory
from tests.stand_ins.nodes import A100, healthy, playing

ADDRESSES = ("0000:03:00.0", "0000:04:00.0")
BRIDGE = "0000:00:01.0"


def config(acs_control):
    """A bridge's configuration space, with ACS as the second extended capability."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x0001 | 0x140 << 20)
    struct.pack_into("<IHH", space, 0x140, 0x000D | 1 << 16, 0x5F, acs_control)
    return bytes(space)


def tree(root, bridge_config, iommu="identity"):
    bridge = root / "devices/pci0000:00" / BRIDGE
    (root / "bus/pci/devices").mkdir(parents=True)
    (root / "kernel").mkdir()
    kinds = {ADDRESSES[0]: "0x030200", ADDRESSES[1]: "0x030000", "0000:04:00.1": "0x040300"}
    for address, kind in kinds.items():
        (bridge / address / "iommu_group").mkdir(parents=True)
        (bridge / address / "iommu_group/type").write_text(iommu + "\n")
        (bridge / address / "vendor").write_text("0x10de\n")
        (bridge / address / "class").write_text(kind + "\n")
        (root / "bus/pci/devices" / address).symlink_to(bridge / address)
    (bridge / "config").write_bytes(bridge_config)
    return Host(pci_gpus(root))


def two_gpus(host, **pair):
    gpus = tuple(Gpu(A100, index=n, pci_address=address) for n, address in enumerate(ADDRESSES))
    return Node(Driver("ok", version="580.1", cards=2), gpus, (GpuPair((0, 1), **pair),), host)


def causes(node):
    return [(f.cause, f.severity) for f in vetting.vet(node, vetting.RULES).findings]


@pytest.mark.parametrize(
    ("bridge_config", "iommu", "expected"),
    [
        (config(0x1D), "identity", ["acs-enabled"]),
        (config(0x01), "identity", []),
        (config(0x00), "DMA-FQ", ["iommu-enabled"]),
        (bytes(256), "identity", []),
        (bytes(256) + struct.pack("<I", 1 | 0x100 << 20) + bytes(3836), "identity", []),  # a loop
    ],
    ids=["redirecting", "validating", "translating", "no PCIe", "looping"],
)
def test_acs_and_the_iommu(tmp_path, bridge_config, iommu, expected):
    host = tree(tmp_path, bridge_config, iommu)
    assert [card.address for card in host.pci_gpus] == list(ADDRESSES)
    assert causes(two_gpus(host, p2p=True)) == [(cause, "warn") for cause in expected]


def test_the_64_bytes_that_a_non_root_reader_gets_mean_unknown(tmp_path):
    node = two_gpus(tree(tmp_path, config(0x1D)[:64]), p2p=True)
    assert causes(node) == []
    assert any(f"ACS is unknown on bridges {BRIDGE}" in gap for gap in vetting.unknowns(node))


def test_acs_and_the_iommu_are_not_shown_where_they_cannot_matter(tmp_path):
    host = tree(tmp_path, config(0x1D), "DMA")
    assert causes(two_gpus(host, p2p=True, nvlink=True)) == []
    assert causes(two_gpus(host, p2p=False)) == []
    assert causes(two_gpus(replace(host, in_virtual_machine=True), p2p=True)) == []


def test_a_dead_driver_does_not_pass_for_a_machine_without_gpus(tmp_path):
    node = Node(Driver("absent", "Driver Not Loaded"), host=tree(tmp_path, config(0)))
    on_cpu = Outcome((Backend("cpu", (Device("cpu", 0),)),))
    verdict = host_analysis.judge_start(node, Outcome(), on_cpu, Requirements("auto", None))
    assert {f.cause: f.severity for f in verdict.findings} == dict.fromkeys(
        ("driver-unavailable", "cpu-fallback"), "fail"
    )
    assert all("container" in finding.evidence[-1] for finding in verdict.findings)


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        (Host(shm_free_mib=64), "shm-too-small"),
        (Host(temp_free_mib=3), "disk-full"),
        (Host(memlock_kib=64, has_infiniband=True), "memlock-limit"),
        (Host(memlock_kib=64), None),
        (Host(nccl_settings={"x": {"NCCL_COMM_BLOCKING": "0"}}), "risky-setting"),
        (
            Host(interfaces=("lo",), nccl_settings={"x": {"NCCL_SOCKET_IFNAME": "eth"}}),
            "network-interface",
        ),
        (
            Host(interfaces=("eth0",), nccl_settings={"x": {"NCCL_SOCKET_IFNAME": "=eth"}}),
            "network-interface",
        ),
        (
            Host(
                interfaces=("lo", "eth0"), nccl_settings={"x": {"NCCL_SOCKET_IFNAME": "^lo,docker"}}
            ),
            None,
        ),
    ],
)
def test_limits_and_settings(host, cause):
    assert causes(two_gpus(host)) == [(cause, "warn")] * bool(cause)


@pytest.mark.parametrize(
    ("vendor", "product", "virtual"),
    [
        ("QEMU", "KVM Virtual Machine", True),
        ("Amazon EC2", "g5g.2xlarge", True),
        ("Amazon EC2", "g5g.metal", False),
        ("Supermicro", "ARS-111GL-NHR", False),
    ],
)
def test_on_arm_the_firmware_tells_a_virtual_machine(tmp_path, vendor, product, virtual):
    (tmp_path / "sys/class/dmi/id").mkdir(parents=True)
    (tmp_path / "sys/class/dmi/id/sys_vendor").write_text(vendor + "\n")
    (tmp_path / "sys/class/dmi/id/product_name").write_text(product + "\n")
    assert survey_host.in_virtual_machine(tmp_path) == virtual


@pytest.mark.parametrize(("name", "busy"), [("NVIDIA GH200 480GB", False), (A100, True)])
def test_memory_in_use_means_a_job_unless_it_is_the_hosts_too(name, busy):
    node = Node(gpus=(Gpu(name, memory_total_mib=1000, memory_used_mib=600),))
    assert (("gpu-busy", "warn") in causes(node)) == busy


def test_the_extras_ask_for_a_cupy_that_finds_nccls_wheel():
    wanted = re.findall(r'"(cupy-[^"]*)"', (ROOT / "pyproject.toml").read_text())
    assert len(wanted) == 2 and all("13.4.1" not in Requirement(r).specifier for r in wanted)


def install(folder, *packages):
    for name, version, *requires in packages:
        info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
        (info / "METADATA").write_text("\n".join(lines))
    return {"PYTHONPATH": folder}


JAX = ("jax", "0.4.35", "jaxlib<=0.4.35,>=0.4.34", 'jaxlib==0.4.34; extra == "cuda12"')
JAX += ('jax-cuda12-plugin[with_cuda]<=0.4.35,>=0.4.34; extra == "cuda12"',)


def cuda12(version):
    return [("jax-cuda12-plugin", version), ("jax-cuda12-pjrt", version)]


@pytest.mark.parametrize(
    ("packages", "driver", "cause"),
    [
        ([("jaxlib", "0.4.34"), *cuda12("0.4.35")], 12040, None),
        ([("jaxlib", "0.4.36"), *cuda12("0.4.35")], 12040, "jax-plugin-mismatch"),
        ([("jaxlib", "0.4.35"), *cuda12("0.4.30")], 12040, "jax-plugin-mismatch"),
        ([("jaxlib", "0.4.35"), *cuda12("0.4.35")], 11040, "driver-too-old"),
        (
            [("jaxlib", "0.4.35"), *cuda12("0.4.35"), ("cupy-cuda13x", "14")],
            13000,
            "mixed-cuda-packages",
        ),
    ],
)
def test_packages(tmp_path, packages, driver, cause):
    env = playing(tmp_path, healthy(A100) | {"CudaVersion": driver}) | install(
        tmp_path, JAX, *packages
    )
    run = inventory(env=env)
    assert [finding["cause"] for finding in run.findings] == [cause] * bool(cause)


def test_pytorchs_settings_are_found_in_the_environment_and_in_nccl_conf(tmp_path):
    (tmp_path / ".nccl.conf").write_text("# mine\nNCCL_ASYNC_ERROR_HANDLING=1\nNCCL_DEBUG=INFO\n")
    env = {**playing(tmp_path, healthy(A100)), "HOME": tmp_path, "NCCL_BLOCKING_WAIT": 1}
    run = inventory(env=env)
    (finding,) = run.findings
    assert (run.code, finding["cause"]) == (0, "ineffective-setting")
    assert "NCCL_BLOCKING_WAIT=1 (in the environment)" in finding["summary"]
    assert f"NCCL_ASYNC_ERROR_HANDLING=1 (in {tmp_path}/.nccl.conf)" in finding["summary"]
    assert "NCCL_DEBUG=INFO" in run.text


@pytest.mark.parametrize("flag", ["--xla_no_such_flag=1", "--xla_gpu_autotune_level=high"])
def test_a_bad_xla_flag_is_named(flag):
    run = check(env={"XLA_FLAGS": flag})
    assert (run.code, run.blamed) == (1, [("bad-xla-flag", [], [])])
    assert flag[2:].partition("=")[0] in run.findings[0]["summary"]
