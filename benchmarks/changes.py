"""Draws runs that change several times, and checks that no token is lost and that repeats stay within the report.

python benchmarks/changes.py [--first 0] [--cases 5000]
"""

import argparse
import logging
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
sys.path[:0] = [str(TESTS), str(TESTS / "model")]

import conftest  # noqa: E402, F401  (keeps datasets off the network)
from model_changes import Corpus, carry_out, check, draw_run  # noqa: E402
from tqdm import tqdm  # noqa: E402


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=5000)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()

    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus(Path(folder))
        for number in tqdm(range(args.first, args.first + args.cases), disable=None):
            run = draw_run(random.Random(number))
            try:
                outcome = carry_out(run, corpus)
                counts["rows repeated"] += check(run, outcome, corpus)
            except Exception:
                counts["failed"] += 1
                print(f"Case {number} fails: {run}\n{traceback.format_exc()}", flush=True)
                continue
            counts.update(["passed", "large" if run.is_large else "small", *outcome.reached])
            counts.update({"changes": outcome.legs - 1, "rows reported": outcome.reported_repeats})
    for name, count in sorted(counts.items()):
        print(f"{name}: {count:,}")
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
