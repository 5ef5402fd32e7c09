"""Where a whole plan's time goes, and how near its attacks come to this machine's rate of matrix products.

python benchmarks/plan_profile.py [digits] [adult] [mnist] [--out FOLDER]
"""

import argparse
import resource
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import torch
from studies import KEYWORDS, StageClock, attackers_of, header, reopened, row, source
from torch.utils.flop_counter import FlopCounterMode

import fedpac
from fedpac.auditing import staging
from fedpac.engine.worker import prepare_thread

STAGES = {"Training": "reference", "Pilot": "pilot", "Certifying": "certificate", "Mapping": "map"}
KINDS = ("training", "server", "informed", "other")


def _kind(frame):
    """What one of the engine's threads is doing. None if it waits."""
    stack = {each.f_code.co_qualname: each for each, _ in traceback.walk_stack(frame)}
    if "Suite.attack" in stack:
        return stack["Suite.attack"].f_locals["self"].attacker
    if "Engine._compute" not in stack:
        return None
    return "training" if stack.keys() & {"endless_rounds", "_descent", "mistakes"} else "other"


@contextmanager
def sampled():
    seen, stop = Counter(), threading.Event()

    def sample():
        while not stop.wait(0.05):
            seen.update(filter(None, map(_kind, sys._current_frames().values())))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()


def least_seconds(work, repeats):
    timings = []
    for _ in range(repeats):
        started = time.process_time()
        work()
        timings.append(time.process_time() - started)
    return min(timings)


def attack_rate(job, suite):
    """Operations per second in the matrix products of one chunk's attack, over the whole time of that attack."""
    setting = job.recipe.setting
    bench = job.bench.folds_for(suite.attacker, setting)[0]
    chunk = bench.engine.chunks(range(32), staging.trial_floats(bench, setting, suite))[0]
    in_place = {torch.ops.aten.baddbmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * left[2] * right[2]}
    with torch.no_grad():
        view = staging.stage(bench, setting, suite, job.seed("rate"), chunk)[0]
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            suite.attack(view)
    with torch.inference_mode():
        return counter.get_total_flops() / least_seconds(lambda: suite.attack(view), 2)


def profile(name, out):
    data, clock, started = source(name), StageClock(), time.perf_counter()
    with mock.patch("fedpac.api.job.show_progress", lambda quiet: nullcontext(clock)), sampled() as seen:
        plan = fedpac.plan(data, device="cpu", out=out and out / name, **KEYWORDS[name])
    clock.stage("Done")
    wall, cpu = time.perf_counter() - started, clock.seconds.total()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    means = ", ".join(f"{each.mean:.3f}" for each in plan.leakage.attackers.values())
    found = plan.status, plan.samples_per_client, plan.protection, f"{plan.dp.epsilon:.2f}", means
    shares = [clock.seconds[each] / cpu for each in STAGES] + [seen[each] / seen.total() for each in KINDS]
    with reopened(data, plan) if plan.status == "certified" else nullcontext() as job:
        prepare_thread()
        square = torch.randn(1024, 1024)
        most = 2 * 1024**3 / least_seconds(lambda: square @ square, 20)
        rates = [f"{attack_rate(job, suite) / most:.0%}" for suite in attackers_of(plan) if job]
    return (
        (*found, f"{plan.utility_loss.mean:.3f}", f"{wall:.0f} s", f"{cpu:.0f}", f"{peak:.1f} GB"),
        [f"{each:.0%}" for each in shares],
        (f"{most / 1e9:.0f}", *rates),
    )


def main(names, out):
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        tables = zip(*fresh.map(profile, names, [out] * len(names)), strict=True)
    headers = (
        ("status", "records", "protection", "epsilon", "leakage", "utility loss", "time", "CPU-seconds", "memory"),
        (*STAGES.values(), *KINDS),
        ("torch.matmul, GFLOP/s on one thread", "server", "informed"),
    )
    for titles, table in zip(headers, tables, strict=True):
        print(header("data", *titles))
        for name, cells in zip(names, table, strict=True):
            row(name, *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(KEYWORDS))
    parser.add_argument("--out", type=Path, help="save each plan in a folder there")
    main(**vars(parser.parse_args()))
