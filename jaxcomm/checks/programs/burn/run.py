"""burn.*: runs each kind of work in turn on the devices of one model, for the task's duration."""

import math
import time
from dataclasses import dataclass, replace
from typing import Protocol

import jax.numpy as jnp

from jaxcomm.checks.burn.events import Crawling, Remeasured, Steadiness
from jaxcomm.checks.programs import number_types
from jaxcomm.checks.programs.burn import memory, products
from jaxcomm.checks.programs.burn.known import KnownAnswers
from jaxcomm.checks.programs.burn.ledger import Ledger
from jaxcomm.checks.programs.burn.memory import Blocks, Passes, Retention
from jaxcomm.checks.programs.burn.products import Products
from jaxcomm.checks.programs.burn.stages import Stages
from jaxcomm.checks.programs.burn.traffic import Traffic
from jaxcomm.checks.programs.cards import Cards, Checked
from jaxcomm.checks.programs.kernels import matrices
from jaxcomm.checks.programs.kernels.kernel import Group
from jaxcomm.checks.programs.kernels.run import groups_for
from jaxcomm.checks.programs.load import Load
from jaxcomm.checks.programs.number_types import BFLOAT16, FLOAT32, FLOAT64, TF32, NumberType
from jaxcomm.core.catalog import (
    BURN_KERNELS,
    BURN_MEMORY,
    BURN_PIPELINE,
    BURN_PRODUCTS,
    BURN_SPEED,
    BURN_STEPS,
    BURN_TRAFFIC,
)
from jaxcomm.core.events import Notice, NotTested
from jaxcomm.core.speed import share_of_speed, shares_of_usual
from jaxcomm.core.task import Devices
from jaxcomm.core.text import name_devices
from jaxcomm.device.context import CheckContext

_SHARES_OF_TIME = {
    BURN_PRODUCTS: 0.43,
    BURN_KERNELS: 0.15,
    BURN_STEPS: 0.15,
    BURN_MEMORY: 0.1,
    BURN_TRAFFIC: 0.15,
    BURN_PIPELINE: 0.02,  # its model is small, and loads the cards little
}
_OF_STEPS = (FLOAT32, TF32, BFLOAT16, FLOAT64)
_NARROWEST, _WIDEST = 32, 1024  # the host computes a step too
_SHARE_OF_MEMORY = 0.9
_FOR_WRITING = 0.06  # of the burn, at most: for the pattern that is held, and again for others
# An empty kernel takes some microseconds. One card that needs this long would hold up all work.
_CRAWL_SECONDS, _BESIDE_OTHERS, _TIMES_THE_FASTEST = 0.1, 0.02, 10
_CRAWL_TRIES, _CRAWL_TRYING_SECONDS = 8, 5.0
_FOR_MORE_PAUSES = 10.0  # seconds
_BYTES_PER_ELEMENT = 64  # of a product's result: twice what float64 needs, with its operands
_LEAST_REMEASUREMENTS, _MOST_REMEASUREMENTS, _REMEASURING_SECONDS = 4, 12, 5.0


class Work(Protocol):
    name: str

    def step(self) -> list[Checked]: ...


@dataclass
class _Turn:
    check: str
    work: Work
    spent: float = 0.0
    has_run: bool = False


def burn(context: CheckContext) -> None:
    if not (devices := _able_to_work(context)):
        return
    task, cards = context.task, Cards(context, devices)
    ledger = Ledger(context.emit, devices, task.seconds)
    turns = _prepare(cards, ledger)
    if BURN_MEMORY in task.parts:  # last, as NCCL and cuBLAS take their own memory at first use
        _run_with_memory(cards, turns, ledger)
    else:
        cards.load = Load(task.seconds)
        _run(turns, ledger, ledger.begin() + task.seconds)
        _heat(cards, turns, ledger)
    ledger.report()
    context.note("share of time in checked work", round(cards.load.busy / ledger.elapsed, 3))
    if BURN_SPEED in task.parts:
        _measure_stragglers([t.work for t in turns if isinstance(t.work, Products)], ledger)


def _able_to_work(context: CheckContext) -> Devices:
    """Reports and leaves out the devices that are too slow to finish any work in time."""
    cards = Cards(context, context.task.devices)
    program = cards.compile("an empty kernel", jnp.invert, zero := cards.words(0))
    best, enough = dict.fromkeys(cards.devices, math.inf), time.monotonic() + _CRAWL_TRYING_SECONDS
    for number in range(_CRAWL_TRIES):
        if number < 2 or time.monotonic() < enough:
            runs = cards.repeat(program, (), zero, 1)
            best = {device: min(best[device], run.seconds) for device, run in runs.items()}
    limit = min(max(_TIMES_THE_FASTEST * min(best.values()), _BESIDE_OTHERS), _CRAWL_SECONDS)
    for device in (device for device in best if best[device] > limit):
        context.emit(Crawling(device, best[device]))
    return tuple(device for device in best if best[device] <= limit)


def _run(turns: list[_Turn], ledger: Ledger, until: float) -> None:
    kinds = [turn.check for turn in turns]
    shares = {check: _SHARES_OF_TIME[check] / kinds.count(check) for check in kinds}
    while turns and (time.monotonic() < until or not all(turn.has_run for turn in turns)):
        due = turns if time.monotonic() < until else [t for t in turns if not t.has_run]
        _take(min(due, key=lambda turn: turn.spent / shares[turn.check]), ledger)
        ledger.report_if_due()


def _heat(cards: Cards, turns: list[_Turn], ledger: Ledger) -> None:
    """Goes on after too weak a load. Products need the host least, and give the most heat."""
    context, load = cards.context, cards.load
    if not context.platform.has_cards:
        return
    whose = name_devices(cards.devices)
    if not (turns := [replace(turn, spent=0.0) for turn in turns if turn.check == BURN_PRODUCTS]):
        return context.emit(NotTested(f"Faults of {whose} that need heat: that takes products."))
    load.work_ended()  # the time may have run out during a pause
    if went_on := not load.is_enough:
        aim = f"going on until it is steady for {load.heating:g} s"
        context.emit(Notice(f"the load on {whose} was too unsteady for heating; {aim}"))
    give_up = time.monotonic() + 2 * load.heating + _FOR_MORE_PAUSES
    while not load.is_enough and time.monotonic() < give_up:
        _take(min(turns, key=lambda turn: turn.spent), ledger)
        ledger.report_if_due()
    context.emit(Steadiness(load.is_enough, went_on, load.pauses, load.paused))


def _run_with_memory(cards: Cards, turns: list[_Turn], ledger: Ledger) -> None:
    """Most memory holds a pattern throughout. The rest is tested whenever other work leaves it."""
    context, seconds = cards.context, cards.context.task.seconds
    free = memory.room(cards)
    size = min(_SHARE_OF_MEMORY * free, memory.most_for_the_host(cards))
    for_work = int(min(2 * memory.in_use_at_most(cards), size / 2))
    blocks = Blocks(cards, size)
    cards.load, start = Load(seconds), ledger.begin()
    held = Retention(blocks, size - for_work, for_work, start + _FOR_WRITING * seconds)
    passes = Passes(blocks, size - held.tested, start)
    turns = [*turns, _Turn(BURN_MEMORY, passes), _Turn(BURN_MEMORY, held, has_run=True)]
    passes.until = start + seconds * (1 - _FOR_WRITING) / 2
    _run(turns, ledger, passes.until)
    ledger.add(BURN_MEMORY, held.name, held.turn_over(time.monotonic() + _FOR_WRITING * seconds))
    passes.until = start + seconds
    _run(turns, ledger, passes.until)
    _heat(cards, turns, ledger)
    ledger.add(BURN_MEMORY, held.name, held.finish())
    if not context.platform.virtual:
        _tell_of_memory(cards, free, size, held, passes)
    tested = held.tested + passes.tested
    context.note("bytes tested", dict.fromkeys(map(str, cards.devices), tested))


def _tell_of_memory(cards: Cards, free: int, size: float, held: Retention, passes: Passes) -> None:
    tested, whose = held.tested + passes.tested, name_devices(cards.devices)
    why = "the host has too little" if size < _SHARE_OF_MEMORY * free else ""
    why = "burn longer" if tested < _SHARE_OF_MEMORY * size else why
    share = f"{1 - tested / free:.0%} of the free memory of {whose}{why and f' ({why})'}"
    cards.context.emit(NotTested(f"{share}, and what CUDA and its libraries hold."))
    hold = f"{held.tested >> 20:,} MiB held each value for {held.seconds:.0f} s"
    cards.context.emit(NotTested(f"Memory of {whose} that fades slowly: {hold}."))


def _take(turn: _Turn, ledger: Ledger) -> None:
    start, work = time.monotonic(), turn.work
    ledger.add(turn.check, work.name, work.step())
    if isinstance(work, Traffic):
        ledger.add(BURN_PRODUCTS, work.load.name, work.of_the_load)
    turn.spent, turn.has_run = turn.spent + time.monotonic() - start, True


def _prepare(cards: Cards, ledger: Ledger) -> list[_Turn]:
    """Compiles and sizes all work except the memory test. Those runs are checked too."""
    context, kinds = cards.context, number_types.of(cards)
    parts, room = context.task.parts, memory.room(cards)
    sized = _sized_products(cards, ledger, kinds if BURN_PRODUCTS in parts else [], room)
    turns = [_Turn(BURN_PRODUCTS, each) for each in sized]  # they are yet to be timed

    def add(check: str, group: Group, copies: int, tries: int) -> None:
        ledger.preparing(check)
        with number_types.if_supported(context, group.name, group.optional):
            work = KnownAnswers(cards, group, copies)
            tries *= not context.platform.virtual  # no load is worth another compilation there
            ledger.add(check, work.name, work.fit(room // 16, tries))
            turns.append(_Turn(check, work, has_run=True))

    for group in groups_for(kinds, everything=True) if BURN_KERNELS in parts else ():
        add(BURN_KERNELS, group, cards.cores, 1)
    for each in (each for each in sized if each.kind in _OF_STEPS and BURN_STEPS in parts):
        add(
            BURN_STEPS,
            matrices.step(each.kind, min(max(each.side // 8, _NARROWEST), _WIDEST)),
            1,
            2,
        )
    if BURN_TRAFFIC in parts and len(cards.devices) > 1:
        ledger.preparing(BURN_TRAFFIC)
        traffic = Traffic(cards, sized[0])
        ledger.add(BURN_TRAFFIC, traffic.name, traffic.fit())
        ledger.add(BURN_PRODUCTS, traffic.load.name, traffic.of_the_load)
        turns.append(_Turn(BURN_TRAFFIC, traffic))
    if BURN_PIPELINE in parts and len(cards.devices) > 1:
        ledger.preparing(BURN_PIPELINE)
        stages = Stages(cards)
        ledger.add(BURN_PIPELINE, stages.name, stages.step())
        turns.append(_Turn(BURN_PIPELINE, stages, has_run=True))
    ledger.report()
    return turns


def _sized_products(
    cards: Cards, ledger: Ledger, kinds: list[NumberType], room: int
) -> list[Products]:
    context, sized, largest = cards.context, list[Products](), products.LARGEST_SIDE
    if not context.platform.virtual:
        largest = min(largest, 2 ** int(math.log2(room / _BYTES_PER_ELEMENT) / 2))
    for kind in kinds:
        ledger.preparing(BURN_PRODUCTS)
        # Other types may be a hundred times as slow as float32.
        side = max(sized[0].side // 2, products.TILE) if sized else products.TILE
        with number_types.if_supported(context, f"{kind.name} products", kind is not FLOAT32):
            work = Products(cards, kind, side)
            ledger.add(BURN_PRODUCTS, kind.name, work.fit(largest))
            sized.append(work)
    sides = {each.name: each.side for each in sized}
    context.note("sides", dict.fromkeys(map(str, cards.devices), sides))
    if small := [each.name for each in sized if not each.fills_the_cores]:
        gap = f"Some cores of {name_devices(cards.devices)}, in {', '.join(small)}"
        context.emit(NotTested(f"{gap}: products large enough for all would take too long."))
    return sized


def _measure_stragglers(sized: list[Products], ledger: Ledger) -> None:
    """Times each slow device again, alternating with the fastest while nothing else runs."""
    worst: dict[int, tuple[float, Products]] = {}
    for each in sized:
        for device, share in shares_of_usual(ledger.speeds(BURN_PRODUCTS, each.name)).items():
            if share < worst.get(device, (each.cards.context.platform.straggler_share,))[0]:
                worst[device] = (share, each)
    for device, (_, slowest) in worst.items():
        context, speeds = slowest.cards.context, ledger.speeds(BURN_PRODUCTS, slowest.name)
        pair = (device, max(speeds, key=speeds.__getitem__))
        alone = [Products(Cards(context, (one,)), slowest.kind, slowest.side) for one in pair]
        runs: dict[int, list[float]] = {one: [] for one in pair}
        enough = time.monotonic() + _REMEASURING_SECONDS
        for number, each in enumerate(alone * _MOST_REMEASUREMENTS):
            if number >= 2 * _LEAST_REMEASUREMENTS and time.monotonic() > enough:
                break
            each.times = slowest.times
            (run,) = each.step()
            ledger.add(BURN_PRODUCTS, slowest.name, [replace(run, flop=0.0)])
            runs[run.device].append(run.flop / run.seconds)
        share = share_of_speed(runs[device], runs[pair[1]])
        context.emit(Remeasured(device, pair[1], slowest.name, share))
