"""Check many random programs, and print a shrunken form of each one that fails.

    python -m fuzz START STOP

Run it in the tests folder. Seeds go in batches to child processes, so that a crash or a hang is
reported with its seed and the run goes on.
"""

import argparse
import collections
import faulthandler
import os
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor

BATCH = 250
MOST_SECONDS = 300


def work(seeds):
    from fuzz import running

    from ferrule.backends.cpu.ir.verify import verifying

    verifying.set(True)
    faulthandler.enable()
    for seed in seeds:
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        case = running.case_for(seed)
        try:
            verdict = "agreed" if running.check(case) else "too sensitive to rounding to judge"
        except Exception as first:
            verdict, (case, error) = "failed", running.shrunk(case, first)
            print(f"# {running.comparison_for(seed).__name__}\n{case}", file=sys.stderr)
            traceback.print_exception(error, limit=-4, chain=False)
        check = running.check_element_loop_gradient if seed % 8 else running.check_element_loops
        try:
            if seed % 8 == 0 or seed % 32 == 4:
                check(seed // 8)
        except Exception as error:
            verdict = "failed"
            print(f"# {check.__name__}({seed // 8})", file=sys.stderr)
            traceback.print_exception(error, limit=-4, chain=False)
        print(f"verdict: {verdict}", flush=True)


def supervise(seeds):
    """The verdict on each seed."""
    verdicts = []
    while rest := seeds[len(verdicts) :]:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "fuzz", str(rest.start), str(rest.stop), "--worker"]
            settings = os.environ | {"FERRULE_CACHE_DIR": cache}
            child = subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True)
        verdicts += re.findall("verdict: (.*)", child.stdout)
        if len(verdicts) < len(seeds):
            print(f"seed {seeds[len(verdicts)]} crashed or hung", file=sys.stderr)
            verdicts.append("crashed")
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    seeds, counts = range(options.start, options.stop), collections.Counter()
    if options.worker:
        return work(seeds)
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    with ThreadPoolExecutor(options.jobs) as pool:
        for verdicts in pool.map(supervise, batches):
            counts.update(verdicts)
            print(f"{counts.total()} programs:", ", ".join(f"{n} {v}" for v, n in counts.items()))
    return bool(counts["failed"] + counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
