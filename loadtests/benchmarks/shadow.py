"""Measure what a shadow adds to the live version's p99, at half load.

    python -m loadtests.benchmarks.shadow IMAGES [PERCENT [MODEL]]

Run this in a project whose server you have started for it, with --allow-deploy.
"""

import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from loadtests.benchmarks.offline import SERVEKIT, describe, served_throughput
from servekit.bench.analysis.stats import mean_interval, paired_ratio
from servekit.bench.load import targets
from servekit.bench.load.generator import generate
from servekit.bench.load.plan import TIMEOUT_SECONDS, Load, Plan
from servekit.common.archive import Archive
from servekit.common.project import Project
from servekit.server.process import Server

ROUNDS, SECONDS = 10, 8


def main(images: str, percent: str = "10", model: str = "resnet18") -> None:
    client, folder = Server.running(project := Project()).client, Path(images)
    rate = max(served_throughput(model, folder) for _ in range(2)) / 2
    with tempfile.TemporaryDirectory() as temp:
        copy = Path(temp, f"{model}.mar")
        Archive.read(project.archive_path(model)).copy_with({"note": "another digest"}, copy)
        # A deploy that is killed in its shadow leaves the new version loaded.
        command = [*SERVEKIT, "deploy", str(copy), "--shadow=0.1"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as deploy:
            line = next(each for each in deploy.stdout or () if each.startswith("Copying"))
            deploy.kill()
    version = line.partition(" to ")[2].partition(",")[0]
    target = targets.prepare(targets.locate(model, []), folder, TIMEOUT_SECONDS)
    p99s: dict[float, list[float]] = {0: [], float(percent) / 100: []}
    compared = dropped = 0
    with ThreadPoolExecutor(1) as pool:
        for seed in range(ROUNDS):
            load = Load(mode="rate", amount=rate)
            plan = Plan(
                targets=[target], load=load, seconds=SECONDS, warm_up=1, timeout=30, seed=seed
            )
            for share in random.sample(list(p99s), 2):
                run = pool.submit(generate, plan)
                while not run.done():
                    report = client.set_shadow(model, version, share)
                    compared, dropped = compared + len(report["pairs"]), dropped + report["dropped"]
                    time.sleep(0.25)
                p99s[share].append(float(np.quantile(run.result().latencies(), 0.99)))
    subprocess.run([*SERVEKIT, "rollback", model], check=True, stdout=subprocess.DEVNULL)
    without, shadowed = p99s.values()
    print(f"At {rate:.0f} a second, p99 is {describe(mean_interval(without))} ms.")
    print(f"With a shadow it is {describe(paired_ratio(shadowed, without))} times that.")
    print(f"{compared:,} requests were compared, and {dropped:,} dropped.")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
