"""A plan's wall time in threads and in local processes, one for each core. It needs a quiet machine.

python benchmarks/worker_speed.py [DATA]
"""

import sys
import time

import torch

import fedpac


def main(data: str = "breast-cancer") -> None:
    cores, found = torch.get_num_threads(), set()
    print(f"fedpac plan {data} --model linear --rounds 3 --max-leakage 0.3 --max-utility-loss 0.25\n")
    print("| placement | seconds |\n| --- | --- |")
    for name, threads, workers in [
        ("1 thread", 1, None),
        (f"{cores} threads", cores, None),
        (f"{cores} processes", cores, cores),
    ]:
        torch.set_num_threads(threads)
        run, started = fedpac.plan, time.perf_counter()
        plan = run(data, model="linear", rounds=3, max_leakage=0.3, max_utility_loss=0.25, workers=workers, quiet=True)
        print(f"| {name} | {time.perf_counter() - started:.1f} |", flush=True)
        found.add((plan.status, plan.samples_per_client, plan.protection, round(plan.leakage.upper, 4)))
    if len(found) > 1:
        sys.exit(f"The plans differ: {found}")


if __name__ == "__main__":
    main(*sys.argv[1:])
