"""Wall time and memory, as ratios to the script that a user would write instead."""

import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product

from tools.benchmark.costs import cost_of, peak_memory

_REPEATS = 9
_QUICK = ("-m", "jaxcomm.test_install", "--platform", "cpu")
_PLAIN, _QUICK_LEVEL, _IMPORT = "The plain script", "Quick level", "`import jax`"
# Each command, and the one that it is held against.
_COMMANDS = {
    _PLAIN: (("tools/plain_install_test.py",), None),
    _QUICK_LEVEL: (_QUICK, _PLAIN),
    "Quick level, with a warm `--cache`": ((*_QUICK, "--cache", "{cache}"), _PLAIN),
    "Full level": ((*_QUICK, "--level", "full"), _QUICK_LEVEL),
    "Quick level, 64 devices": ((*_QUICK, "--devices", "64"), _QUICK_LEVEL),
    "`inventory`": (("-m", "jaxcomm", "inventory"), _PLAIN),
    _IMPORT: (("-c", "import jax"), None),
    "`--help`": (("-m", "jaxcomm", "--help"), _IMPORT),
    "`check --list`": (("-m", "jaxcomm", "check", "--list"), _IMPORT),
    "`explain` on a small log": (
        ("-m", "jaxcomm", "explain", "tests/samples/healthy.log"),
        _IMPORT,
    ),
}


def measure() -> Iterator[Sequence[str]]:
    # Commands take turns, so that a change in the machine's load hits all of them.
    with tempfile.TemporaryDirectory() as cache:
        _seconds((*_QUICK, "--cache", cache))
        commands = {name: [x.format(cache=cache) for x in c] for name, (c, _) in _COMMANDS.items()}
        times: dict[str, list[float]] = {name: [] for name in commands}
        for round_, name in product(range(_REPEATS), commands):
            if round_ == _REPEATS // 2 or _COMMANDS[name][1] != _QUICK_LEVEL:  # those take long
                times[name].append(_seconds(commands[name]))
    medians = {name: statistics.median(each) for name, each in times.items()}
    yield ("Command", "Wall time", "Ratio", "Against", "Peak PSS", "Peak sum of RSS")
    for name, (command, yardstick) in _COMMANDS.items():
        sizes = peak_memory([sys.executable, *command]) if name in (_PLAIN, _QUICK_LEVEL) else ()
        memory = [f"{size / 1e6:,.0f} MB" for size in sizes] or ["", ""]
        ratio = f"{medians[name] / medians[yardstick]:.2f}" if yardstick else ""
        yield (name, f"{medians[name]:.2f} s", ratio, yardstick or "", *memory)


def _seconds(arguments: Sequence[str]) -> float:
    return cost_of([sys.executable, *arguments]).seconds
