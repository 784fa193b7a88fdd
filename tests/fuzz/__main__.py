"""Compares jppl with a float64 reference on random programs, for as long as is asked."""

import argparse
import collections
import itertools
import pprint
import random
import time
import traceback

import conftest  # noqa: F401  # The tests' JAX settings hold here too.
from fuzz.cases import draw_case
from fuzz.check import check


def main():
    parser = argparse.ArgumentParser(prog="make fuzz ARGS=...", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1, help="default: 1")
    parser.add_argument("--seed", type=int, help="of the first case; default: a random one")
    parser.add_argument("--cases", type=int, help="stop after this many")
    args = parser.parse_args()
    first = random.randrange(10**9) if args.seed is None else args.seed
    deadline = time.monotonic() + 60 * args.minutes
    counts, failures = collections.Counter(), 0
    print(f"Starting at seed {first}.", flush=True)
    for seed in itertools.islice(itertools.count(first), args.cases):
        case = draw_case(seed)
        try:
            counts += check(case)
        except Exception:
            failures += 1
            print(f"\n{pprint.pformat(case, width=100)}\n{traceback.format_exc(limit=-3)}", end="")
            print(f"Replay it with `make fuzz ARGS='--seed {seed} --cases 1'`.", flush=True)
        if time.monotonic() > deadline:
            break
    print(
        f"\n{failures} cases failed and {counts['cases']} passed, {counts['rejected']} of them by "
        f"an error that the manual lists. {counts['draws']} draws gave {counts['numbers']:,} "
        f"numbers, of which float32 cannot decide {counts['undecided']:,}."
    )
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
