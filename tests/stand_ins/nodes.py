"""Made-up nodes, as answers for the emulator's NVML. It builds and runs without the rest."""

import functools
import subprocess
import tempfile
from itertools import combinations
from pathlib import Path

SOFTGPU = Path(__file__).parents[2] / "tools" / "softgpu"
H100, A100, A800 = "NVIDIA H100 80GB HBM3", "NVIDIA A100 80GB PCIe", "NVIDIA A800 80GB PCIe"
_CAPABILITIES = {"H100": "9 0", "A100": "8 0", "A800": "8 0", "T400": "7 5", "4090": "8 9"}
_BUILD = tempfile.TemporaryDirectory(prefix="jaxcomm-nvml-")


@functools.cache
def _libraries():
    folder = Path(_BUILD.name)
    sources = [SOFTGPU / "nvml/nvml.cc", SOFTGPU / "core/machine.cc"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run([*command, *sources], check=True, timeout=300)
    (folder / "libcuda.so.1").write_text("")  # a file that cannot be loaded hides a real CUDA
    return folder


def uuid(number, kind="GPU"):
    return f"{kind}-{number + 0xA0:02x}3456ab-0000-4000-8000-00000000{number:04x}"


def geforce(*names):
    """Cards that answer little more than who they are."""
    answers = {"Init": "", "Count": len(names), "DriverVersion": "580.65.06", "CudaVersion": 13000}
    for card, name in enumerate(names):
        answers |= {
            f"Handle {card}": "",
            f"Name {card}": name,
            f"UUID {card}": uuid(card),
            f"PciInfo {card}": f"00000000:{0x1A + card:02X}:00.0",
            f"CudaComputeCapability {card}": next(c for m, c in _CAPABILITIES.items() if m in name),
        }
    return answers


def healthy(*names):
    answers = geforce(*names)
    for card, name in enumerate(names):
        of_card = {
            "MemoryInfo": f"{80 << 30} {600 << 20}",
            "Processes": "",
            "UtilizationRates": 0,
            "ComputeMode": 0,
            "EccMode": "1 1",
            "MigMode": "0 0",
            "RemappedRows": "0 0 0 0",
            "CurrentClocksEventReasons": "error 13",  # as in an old driver, which lacks that name
            "CurrentClocksThrottleReasons": 0x1 | 0x4,
            "CurrPcieLinkGeneration": 1,
            "MaxPcieLinkGeneration": 4,
            "CurrPcieLinkWidth": 8,
            "MaxPcieLinkWidth": 16,
            "PcieReplayCounter": 0,
            "Fabric": "3 0" if name == H100 else "0 0",
        }
        answers |= {f"{call} {card}": answer for call, answer in of_card.items()}
        answers |= {f"TotalEccErrors {card} {kind} {span}": 0 for kind in (0, 1) for span in (0, 1)}
        for link in range(18 if name == H100 else 12):
            answers[f"NvLinkState {card} {link}"] = int(name == H100)
            answers[f"NvLinkRemoteDeviceType {card} {link}"] = 2
    for a, b in combinations(range(len(names)), 2):
        answers[f"P2PStatus {a} {b} 0"] = 0
        answers[f"P2PStatus {a} {b} 2"] = 0 if names[a] == names[b] == H100 else 5
        answers[f"Ancestor {a} {b}"] = 10 if a // 2 == b // 2 else 50
    return answers


def playing(folder, answers):
    """The environment in which NVML gives these answers, and there is no CUDA."""
    (folder / "nvml").write_text("".join(f"{key}={value}\n" for key, value in answers.items()))
    (folder / "journal").write_text("")
    return {"LD_LIBRARY_PATH": _libraries(), "SOFTGPU_MACHINE": folder, "SOFTGPU_TRACE": 1}
