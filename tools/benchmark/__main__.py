"""python -m tools.benchmark [PART...] prints each part as a Markdown table."""

import argparse
import importlib
import os

PARTS = (
    "speed",
    "gpu_speed",
    "scale",
    "long_run",
    "plans",
    "detection",
    "false_alarms",
    "blame",
    "emulated",
    "acceptance",
    "cure",
    "burn",
    "verify",
    "slips",
    "scripts",
    "upgrade",
    "gate_costs",
    "sweep",
    "explain",
    "cluster",
    "reliability",
    "kills",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    # An installed package has its bytecode, so start-up must be measured with it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for part in parts:
        header, *rows = importlib.import_module(f"tools.benchmark.{part}").measure()
        for row in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(row)} |")
        print(flush=True)


if __name__ == "__main__":
    main()
