"""Damages the input of our own parsers for a long time. The tests do so briefly.

python benchmarks/fuzz.py [--minutes 10] [--seed 1] [messages] [arrow] [cache]
"""

import argparse
import itertools
import logging
import random
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import fuzzing

ROUNDS = 200


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parsers", nargs="*", default=["messages", "arrow", "cache"])
    parser.add_argument("--minutes", type=float, default=10, help="for each parser")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # datasets logs each file that it refuses
    for name in args.parsers:
        deadline, refused = time.monotonic() + 60 * args.minutes, 0
        for number in itertools.count():
            if time.monotonic() > deadline:
                break
            try:
                refused += getattr(fuzzing, f"fuzz_{name}")(random.Random(f"{args.seed} {number}"), ROUNDS)
            except BaseException:
                print(f"{name} fails with the seed '{args.seed} {number}'", flush=True)
                raise
        print(f"{name}: {number * ROUNDS:,} inputs, of which {refused:,} were refused", flush=True)


if __name__ == "__main__":
    main()
