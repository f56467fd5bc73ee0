"""Runs the benchmarks named, or all of them, and prints a Markdown table."""

import argparse
import importlib

from benchmarks.measure import HEADER

SUITES = """local same_host small remote transforms weights training scale large_sets cluster deltas
    costs catching_up hosts fleet serving adapters queues restarts teams tables floors""".split()  # noqa: SIM905
ON_REQUEST = ["gpu"]  # It needs a GPU.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES + ON_REQUEST))
    suites = parser.parse_args().suites or SUITES
    if unknown := [suite for suite in suites if suite not in SUITES + ON_REQUEST]:
        parser.error(f"there is no suite {unknown[0]!r}")
    print(HEADER)
    for suite in suites:
        for row in importlib.import_module(f"benchmarks.{suite}").run():
            print(row, flush=True)


if __name__ == "__main__":
    main()
