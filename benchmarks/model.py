"""Run the model of tests/model/ for as long as you like: draw cases, and check each against plain datasets.

A case that fails in a way that is not known is printed, and then made simpler. With --large, each case has a source of
over 64 MB, and none of shardmark's sizes is lowered.

python benchmarks/model.py [--minutes 10] [--seed 0] [--large | --tokens] [--case NUMBER] [--no-simplify]
"""

import argparse
import gc
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
sys.path += [str(TESTS), str(TESTS / "model")]
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # or each rank that outlives the store prints a stack

import datasets  # noqa: E402
from model_answer import NoAnswer  # noqa: E402
from model_checks import failures  # noqa: E402
from model_draws import draw_numbered_case  # noqa: E402
from model_faults import KNOWN_FAULTS, unexplained  # noqa: E402
from model_reach import CONDITIONS, conditions_reached  # noqa: E402
from model_simpler import simplest  # noqa: E402
from model_tokens import draw_token_case  # noqa: E402
from model_trials import trial_of  # noqa: E402

MOST_SECONDS = 600  # of one case


def try_case(case, counts):
    """The messages of what went wrong, by the name of the check or of the exception."""
    try:
        signal.alarm(MOST_SECONDS)
        with trial_of(case) as trial:
            broken = failures(trial)
            counts.update(conditions_reached(trial))
            counts.update(fault.name for fault in KNOWN_FAULTS if fault.shows_in(trial, broken))
            return {check.__name__: message for check, message in unexplained(trial, broken).items()}
    except NoAnswer:
        counts["no answer"] += 1
        return {}
    except Exception as error:
        return {type(error).__name__: traceback.format_exc()}
    finally:
        signal.alarm(0)


def give_up(*_):
    raise TimeoutError(f"The case has run for {MOST_SECONDS} seconds.")


def report(title, case, messages):
    print(f"\n{title}:\n{case}")
    for name, message in messages.items():
        print(f"  {name}: {message}", flush=True)


def simplify(case, messages):
    simpler = simplest(case, lambda candidate: bool(try_case(candidate, Counter()).keys() & messages.keys()))
    report("Made simpler", simpler, try_case(simpler, Counter()))


def case_numbers(seed, minutes):
    rng = random.Random(seed)
    deadline = time.monotonic() + 60 * minutes
    while time.monotonic() < deadline:
        yield rng.randrange(2**32)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="start no case after so long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--large", action="store_true", help="draw data that is really large")
    parser.add_argument("--tokens", action="store_true", help="draw token files and chats")
    parser.add_argument("--case", type=int, help="run only the case of this number")
    parser.add_argument("--no-simplify", action="store_true", help="leave failing cases as they were drawn")
    arguments = parser.parse_args()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    datasets.disable_progress_bars()
    signal.signal(signal.SIGALRM, give_up)
    gc.freeze()  # or each fork would copy the frameworks' objects

    counts = Counter()
    numbers = case_numbers(arguments.seed, arguments.minutes) if arguments.case is None else [arguments.case]
    for number in numbers:
        case = draw_token_case(number) if arguments.tokens else draw_numbered_case(number, arguments.large)
        if case is None:
            continue
        counts["drawn"] += 1
        if messages := try_case(case, counts):
            counts["failed"] += 1
            report(f"Case {number} fails", case, messages)
            if not arguments.no_simplify:
                simplify(case, messages)

    print("\nCases that reached each condition:", ", ".join(f"{name} {counts[name]}" for name in CONDITIONS))
    print("\nCases that showed each known fault:")
    for fault in KNOWN_FAULTS:
        print(f"{counts[fault.name]:6}  {fault.name}")
    print(f"\nOf {counts['drawn']} cases, {counts['failed']} failed and {counts['no answer']} had no plain answer.")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
