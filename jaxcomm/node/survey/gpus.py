"""Finds the visible GPUs, and asks NVML about those alone."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import pynvml

from jaxcomm.core.events import Phase
from jaxcomm.core.node import Driver, Gpu, Node
from jaxcomm.node.survey import nvml
from jaxcomm.node.survey.cuda import CudaView, ask_cuda, cuda_version

_OUT_OF_REACH = (
    pynvml.NVMLError_GpuIsLost,
    pynvml.NVMLError_InsufficientPower,  # a loose power cable
    pynvml.NVMLError_IrqIssue,
    pynvml.NVMLError_Unknown,
)


def survey(
    node: Node, environment: Mapping[str, str], use_cuda: bool, announce: nvml.Announce
) -> Iterator[Node]:
    """Yields the node whenever more is known, so that a call that hangs loses little."""
    # Without persistence mode, the driver takes seconds to wake each card.
    announce(Phase("start NVML", "connect"))
    node = replace(node, driver=_start())
    yield node
    if node.driver.state != "ok":
        return
    cards, handles = _identify(node.driver.cards or 0, announce)
    mask = environment.get("CUDA_VISIBLE_DEVICES")
    by_mask, bad_entry = apply_mask(mask, cards)
    yield replace(node, gpus=_numbered(by_mask))

    announce(Phase("start CUDA", "connect"))
    cuda = ask_cuda() if use_cuda and cards else CudaView()
    in_pci_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    order_matters = mask is None or any(entry.strip()[:1].isdigit() for entry in mask.split(","))
    mixed = len({card.name for card in cards if not card.lost}) > 1
    driver = replace(
        node.driver,
        cuda_version=cuda.version or node.driver.cuda_version,
        cuda_works=True if cuda.uuids else False if cuda.error else None,
        cuda_error=cuda.error,
        ordinals_assumed=cuda.uuids is None and mixed and order_matters and not in_pci_order,
        bad_mask_entry=bad_entry,
    )
    gpus = list(_numbered(by_mask) if cuda.uuids is None else _as_cuda_shows(cuda.uuids, cards))
    # A lost card has no UUID by which CUDA or the mask could name it, but may well be meant.
    unresolved = bool(bad_entry and bad_entry.startswith("GPU-"))
    if len(gpus) < len(by_mask) + unresolved:
        shown = {gpu.index for gpu in gpus}
        meant = [*by_mask, *(card for card in cards if unresolved and card.lost)]
        absent = {card.index: card for card in meant if card.index not in shown}.values()
        # Beside MIG slices, CUDA leaves cards out by design.
        has_mig = any(card.mig_enabled for card in cards)
        gpus += [replace(c, hidden_from_cuda=not c.lost) for c in absent if c.lost or not has_mig]
    for position, gpu in enumerate(gpus):
        yield replace(node, driver=driver, gpus=tuple(gpus))
        if gpu.index in handles:
            gpus[position] = nvml.ask(gpu, handles[gpu.index], nvml.HEALTH, announce, (position,))
    node = replace(node, driver=driver, gpus=tuple(gpus))
    yield node

    announce(Phase("ask NVML about pairs of GPUs", "run"))
    reachable = sorted({gpu.index for gpu in gpus if gpu.index in handles and not gpu.lost})
    pairs = [nvml.ask_pair((a, b), handles[a], handles[b]) for a, b in combinations(reachable, 2)]
    yield replace(node, pairs=tuple(pairs))


def _start() -> Driver:
    try:
        pynvml.nvmlInit()
        driver = Driver("ok", cards=pynvml.nvmlDeviceGetCount())
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        return Driver("absent", nvml.describe_error(error))
    except pynvml.NVMLError_LibRmVersionMismatch as error:
        return Driver("mismatch", nvml.describe_error(error))
    except (pynvml.NVMLError_GpuIsLost, pynvml.NVMLError_Unknown) as error:
        return Driver("broken", nvml.describe_error(error))
    except pynvml.NVMLError as error:
        return Driver("unknown", nvml.describe_error(error))
    with contextlib.suppress(pynvml.NVMLError):
        driver = replace(driver, version=pynvml.nvmlSystemGetDriverVersion())
    with contextlib.suppress(pynvml.NVMLError):
        driver = replace(driver, cuda_version=cuda_version(pynvml.nvmlSystemGetCudaDriverVersion()))
    return driver


def _identify(count: int, announce: nvml.Announce) -> tuple[list[Gpu], dict[int, nvml.Handle]]:
    cards, handles = [], {}
    for index in range(count):
        announce(Phase(f"ask NVML for GPU {index}", "run"))
        try:
            handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_NoPermission:
            continue  # a container or a scheduler keeps it from us, and from CUDA too
        except pynvml.NVMLError_ResetRequired:
            cards.append(Gpu(index=index, reset_required=True))
        except _OUT_OF_REACH as error:
            cards.append(Gpu(index=index, lost=nvml.describe_error(error)))
        except pynvml.NVMLError as error:
            cards.append(Gpu(index=index, unknown={"everything": nvml.describe_error(error)}))
        else:
            cards.append(nvml.ask(Gpu(index=index), handles[index], nvml.IDENTITY, announce))
    return cards, handles


def _numbered(gpus: list[Gpu]) -> tuple[Gpu, ...]:
    return tuple(replace(gpu, ordinal=ordinal) for ordinal, gpu in enumerate(gpus))


def _as_cuda_shows(uuids: tuple[str, ...], cards: list[Gpu]) -> tuple[Gpu, ...]:
    # A card without a handle has no UUID. If CUDA shows it, only an unknown error is disproved.
    vague = nvml.describe_error(pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN))
    sick = (c for c in cards if not c.uuid and (c.reset_required or c.lost not in (None, vague)))

    def find(uuid: str) -> Gpu:
        known = device_with_uuid(f"GPU-{uuid}", cards)
        known = known or device_with_uuid(f"MIG-{uuid}", cards)
        unlisted = Gpu(unknown={"everything": "NVML does not list it"})
        return known or replace(next(sick, unlisted), uuid=f"GPU-{uuid}")

    return _numbered([find(uuid) for uuid in uuids])


def apply_mask(mask: str | None, cards: Sequence[Gpu]) -> tuple[list[Gpu], str | None]:
    """Returns the visible devices in order, and the invalid entry that ended the list, if any.

    `cards` are in PCI order, which CUDA's default order keeps among cards of one model.
    """
    if mask is None:
        return list(cards), None
    visible: list[Gpu] = []
    for entry in (entry.strip() for entry in mask.split(",") if mask.strip()):
        gpu = _resolve(entry, cards)
        if gpu is None:
            return visible, entry
        if gpu in visible:
            return [], entry  # CUDA refuses a mask that names a device twice
        visible.append(gpu)
    return visible, None


def device_with_uuid(prefix: str, cards: Sequence[Gpu]) -> Gpu | None:
    """Returns the card or MIG slice whose UUID has this prefix, if there is exactly one."""
    slices = [
        replace(card, uuid=part.uuid, name=part.name or card.name)
        for card in cards
        for part in card.mig_slices
    ]
    found = [
        gpu for gpu in (*cards, *slices) if (gpu.uuid or "").lower().startswith(prefix.lower())
    ]
    return found[0] if len(found) == 1 else None


def _resolve(entry: str, cards: Sequence[Gpu]) -> Gpu | None:
    # CUDA reads an index as strtol does, so "1gpu" is 1.
    if index := re.match(r"\+?[0-9]{1,9}", entry):
        return cards[int(index[0])] if int(index[0]) < len(cards) else None
    if old_style_slice := re.fullmatch(r"MIG-(GPU-[^/]+)/\d+/\d+", entry):
        entry = old_style_slice[1]
    return device_with_uuid(entry, cards) if entry.startswith(("GPU-", "MIG-")) else None
