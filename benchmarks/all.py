"""Every comparison with a peer, as one JSON object. Run it on an idle machine: `make bench OUT=file.json`."""

import argparse
import json
import multiprocessing
import os
import pkgutil
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

BENCHMARKS = {
    "loopback": "rounds:measure_loopback",
    "wan": "rounds:measure_wan",
    "traffic": "traffic:measure_traffic",
    "link": "link:measure_study",
    "ingest": "ingest:run_benchmark",
    "step": "step:measure_step",
}


def run_benchmark(name: str) -> dict[str, object]:
    if name == "step" and not pkgutil.resolve_name("torch.cuda:is_available")():
        return {"step_vs_monai": None, "skipped": "no GPU"}
    return pkgutil.resolve_name(BENCHMARKS[name])()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="rewritten after each benchmark")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    machine = {"platform": platform.platform(), "cores": os.cpu_count()}
    details: dict[str, dict[str, object]] = {}
    for name in options.only:
        print(f"Measuring {name}…", file=sys.stderr)
        # One process for each, so that none inherits another's threads or memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            details[name] = executor.submit(run_benchmark, name).result()
        ratios = {key: value for part in details.values() for key, value in part.items() if "_vs_" in key}
        options.out.write_text(json.dumps(ratios | {"machine": machine, "details": details}, indent=2))
    print(json.dumps(ratios, indent=2))
