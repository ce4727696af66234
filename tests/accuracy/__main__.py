"""Sweep every special function and distribution against mpmath, and print what falls short.

    python -m accuracy [--seed N] [--points N] [ROW ...]

Run it in the tests folder. A row is named by its first function or its distribution.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from accuracy import special_rows, stats_rows
from accuracy.judging import TOLERANCES, WAYS, WIDENED, check

ROWS = special_rows.ROWS + stats_rows.ROWS


def sweep(options, index):
    start = time.process_time()
    runs = [
        (way, dtype)
        for way in options.ways
        for dtype in TOLERANCES
        if way == "reverse" or dtype == "float64" or ROWS[index].name not in WIDENED
    ]
    return check(ROWS[index], options.points, options.seed, runs), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--points", type=int, default=200)
    parser.add_argument("--ways", type=lambda text: text.split(","), default=list(WAYS))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if unknown := set(options.rows) - {row.name for row in ROWS}:
        parser.error(f"there is no row {unknown.pop()!r}")
    chosen = [i for i, row in enumerate(ROWS) if not options.rows or row.name in options.rows]
    judged = failed = 0
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(options.jobs) as pool:
        os.environ["FERRULE_CACHE_DIR"] = cache
        results = pool.map(functools.partial(sweep, options), chosen)
        for index, (verdict, seconds) in zip(chosen, results, strict=True):
            print(
                f"{ROWS[index].name}: {verdict.judged} results, {len(verdict.failures)} wrong, "
                f"{verdict.out_of_reach} NaN; the worst used {verdict.worst:.2g} of its tolerance "
                f"({seconds:.0f} s)",
                *verdict.failures,
                sep="\n    ",
                flush=True,
            )
            judged, failed = judged + verdict.judged, failed + len(verdict.failures)
    print(f"{judged} results, {failed} wrong")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
