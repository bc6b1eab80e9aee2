"""Describes the host around the GPUs: its PCI tree, its limits, its settings and its packages."""

import contextlib
import os
import re
import resource
import shutil
import socket
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement

from jaxcomm.core.node import Host, PciGpu, pci_address
from jaxcomm.node.survey.libnccl import nccl_settings

SYSFS = Path("/sys")
_HYPERVISORS = re.compile(
    "KVM|QEMU|VMware|Xen|OpenStack|KubeVirt|Cloud Hypervisor|Virtual Machine|Amazon EC2"
    "|Google Compute Engine|Alibaba Cloud ECS|linux,dummy-virt"
)
_CUDA_PACKAGES = (
    "jax-cuda{}-plugin",
    "jax-cuda{}-pjrt",
    "cupy-cuda{}x",
    "nvidia-nccl-cu{}",
    "nvidia-cudnn-cu{}",
)
_PACKAGES = ("jax", "jaxlib", *(name.format(n) for name in _CUDA_PACKAGES for n in (11, 12, 13)))
_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers
_EXTENDED_CAPABILITIES = 0x100
_ACS = 0x000D
_ACS_REDIRECTS = 0x4 | 0x8  # of requests and of completions
_PLAIN_PCI_CONFIG_BYTES = 256


def describe_host(environment: Mapping[str, str]) -> Host:
    temp_folder = environment.get("TMPDIR") or "/tmp"
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    packages = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages[name] = str(metadata.version(name))
    return Host(
        pci_gpus=pci_gpus(SYSFS),
        in_container=_in_container(environment),
        in_virtual_machine=in_virtual_machine(Path("/")),
        has_infiniband=any((SYSFS / "class/infiniband").glob("*")),
        interfaces=_interfaces(),
        shm_free_mib=_free_mib("/dev/shm"),
        temp_folder=temp_folder,
        temp_free_mib=_free_mib(temp_folder),
        memlock_kib=None if memlock == resource.RLIM_INFINITY else memlock >> 10,
        device_mask=environment.get("CUDA_VISIBLE_DEVICES"),
        nccl_settings=nccl_settings(environment),
        packages=packages,
        jax_requires=_jax_requires(packages),
    )


def in_virtual_machine(root: Path) -> bool:
    """Only x86 CPUs have a hypervisor flag. On others, the firmware names the hypervisor."""
    if " hypervisor" in _read(root / "proc/cpuinfo") or _read(root / "sys/hypervisor/type"):
        return True
    names = " ".join(_read(root / "sys/class/dmi/id" / n) for n in ("sys_vendor", "product_name"))
    names += _read(root / "sys/firmware/devicetree/base/compatible")
    # Clouds give their rented bare metal the same vendor, and a product such as g5g.metal.
    return bool(_HYPERVISORS.search(names)) and "metal" not in names


def _in_container(environment: Mapping[str, str]) -> bool:
    marks = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")
    variables = ("container", "KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES")
    return any(map(os.path.exists, marks)) or any(name in environment for name in variables)


def _interfaces() -> tuple[str, ...]:
    with contextlib.suppress(OSError):
        return tuple(name for _, name in socket.if_nameindex())
    return ()


def _free_mib(folder: str) -> int | None:
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage(folder)
        return usage.free >> 20 if usage.total else None  # an unlimited tmpfs reports no size
    return None


def _jax_requires(packages: Mapping[str, str]) -> dict[str, str]:
    """Returns the version ranges of jaxlib and the CUDA plugins that the installed jax requires."""
    ranges: dict[str, str] = {}
    for line in (metadata.requires("jax") or ()) if "jax" in packages else ():
        with contextlib.suppress(InvalidRequirement):
            needs = Requirement(line)
            # Extras pin jaxlib more narrowly than jax itself needs.
            if needs.name in packages and (needs.name != "jaxlib" or needs.marker is None):
                ranges.setdefault(needs.name, str(needs.specifier))
    return ranges


def _read(path: Path) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read(1 << 16).strip()
    return ""


def pci_gpus(sysfs: Path) -> tuple[PciGpu, ...]:
    return tuple(
        _describe(device.resolve(), sysfs)
        for device in sorted((sysfs / "bus/pci/devices").glob("*"))
        if _read(device / "vendor") == _NVIDIA and _read(device / "class").startswith(_GPU_CLASSES)
    )


def _describe(device: Path, sysfs: Path) -> PciGpu:
    bridges = {path.name: _redirects(path) for path in device.parents if pci_address(path.name)}
    driver = device / "driver"
    return PciGpu(
        address=device.name,
        driver=Path(os.readlink(driver)).name if driver.is_symlink() else None,
        acs_redirecting=tuple(bridge for bridge, state in bridges.items() if state),
        acs_unknown=tuple(bridge for bridge, state in bridges.items() if state is None),
        iommu=_iommu(device, sysfs),
    )


def _redirects(bridge: Path) -> bool | None:
    try:
        config = (bridge / "config").read_bytes()
    except OSError:
        return None
    if len(config) < _PLAIN_PCI_CONFIG_BYTES:
        return None  # only root may read past the first 64 bytes
    offset, seen = _EXTENDED_CAPABILITIES, set()
    while _EXTENDED_CAPABILITIES <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header == 0xFFFFFFFF:
            return None  # the bridge does not answer
        if header & 0xFFFF == _ACS:
            return bool(int.from_bytes(config[offset + 6 : offset + 8], "little") & _ACS_REDIRECTS)
        offset = (header >> 20) & 0xFFC
    return False


def _iommu(device: Path, sysfs: Path) -> Literal["none", "passthrough", "translating"] | None:
    if not (device / "iommu_group").exists():
        return "none" if (sysfs / "kernel").is_dir() else None
    kind = _read(device / "iommu_group/type")  # absent before Linux 5.11
    return "passthrough" if kind == "identity" else "translating" if kind[:3] == "DMA" else None
