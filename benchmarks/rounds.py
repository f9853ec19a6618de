"""The cost of a round beyond computing gradients, against NVIDIA FLARE and upstream Flower. Needs nginx.

    python benchmarks/rounds.py loopback                the `cpu` preset, four sites
    python benchmarks/rounds.py wan                     the `paper` preset, three sites on shaped links
    python benchmarks/rounds.py sites 4 8 16 30         the `cpu` preset against the number of sites
    python benchmarks/rounds.py endurance 5000          round time and memory over that many rounds

Sites are separate processes and compute no gradient. The peers send the weights down and up, and average
them. crossmix also masks, writes audit logs and checkpoints, steps its optimizer, and passes a gateway.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from federation import (
    MEGABITS_PER_S,
    ROUND_TRIP_S,
    Usage,
    count_weights,
    run_federation,
    write_placeholder_sites,
)

from crossmix_common.config.study import StudyConfig
from crossmix_lab.simulation.loopback import find_free_port
from crossmix_lab.simulation.shaped_link import ShapedLink
from crossmix_server.transport.child_process import ChildProcess

LOOPBACK_SITE_COUNT, WAN_SITE_COUNT = 4, 3
WARM_UP_ROUNDS = 2
UNUSED_GRID = (16, 32, 32)
"""No scan is trained on, and a site rejects a grid that it lacks the memory for."""
TIMEOUT_S = 600
PEERS = Path(__file__).absolute().parent / "peers"
PEERS_VENV = Path(os.environ.get("CROSSMIX_PEERS_VENV", PEERS.parents[1] / ".venv-peers"))
FLARE_POLL_INTERVALS_S = (0.01, 0.03)  # the default is 2 s, and shorter intervals cost it CPU


def sample_crossmix(study: StudyConfig, site_count: int, round_count: int, **options: Any) -> list[Usage]:
    """Return the usage after the warm-up and after each of `round_count` more rounds."""
    with tempfile.TemporaryDirectory() as scratch:
        sites = write_placeholder_sites(Path(scratch, "scans"), site_count)
        samples = run_federation(
            study,
            sites,
            Path(scratch),
            skip_gradients=True,
            max_rounds=WARM_UP_ROUNDS + round_count,
            **options,
        )
    return samples[WARM_UP_ROUNDS:-1]


def measure_crossmix(
    preset: str, site_count: int, min_rounds: int, *, is_shaped: bool = False
) -> dict[str, float]:
    """Return the mean usage of a round, over whole checkpoint intervals."""
    study = StudyConfig.from_preset(preset=preset, holdout=0, preparation={"shape": UNUSED_GRID})
    round_count = min_rounds + -min_rounds % study.training.checkpoint_rounds
    first, *_, last = map(asdict, sample_crossmix(study, site_count, round_count, is_shaped=is_shaped))
    return {key: (last[key] - first[key]) / round_count for key in first}


def install_peers() -> None:
    required, installed = PEERS / "requirements.txt", PEERS_VENV / "requirements.txt"
    if not installed.exists() or installed.read_text() != required.read_text():
        subprocess.run([sys.executable, "-m", "venv", PEERS_VENV], check=True)
        subprocess.run([PEERS_VENV / "bin/python", "-m", "pip", "install", "-qr", required], check=True)
        installed.write_text(required.read_text())


def measure_peer(
    peer: str, preset: str, site_count: int, round_count: int, *, is_shaped: bool = False, **settings: Any
) -> dict[str, float]:
    """Return the mean wall time of a round, and for FLARE the CPU time of its server's processes."""
    install_peers()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        samples_path, log_path, port = directory / "samples.json", directory / "log", find_free_port()
        job = settings | {
            "peer": peer,
            "port": port,
            "site_ports": [
                stack.enter_context(ShapedLink(port, MEGABITS_PER_S, ROUND_TRIP_S)).port
                if is_shaped
                else port
                for _ in range(site_count)
            ],
            "site_count": site_count,
            "weight_count": count_weights(StudyConfig.from_preset(preset=preset)),
            "round_count": WARM_UP_ROUNDS + round_count,
            "output_path": str(samples_path),
        }
        path = f"{PEERS_VENV / 'bin'}{os.pathsep}{os.environ['PATH']}"
        command = [
            "env",
            f"HOME={directory}",
            f"PATH={path}",
            "no_proxy=*",
            "python",
            str(PEERS / "launch.py"),
        ]
        child = ChildProcess([*command, json.dumps(job)], directory, stack.enter_context(log_path.open("w")))
        stack.callback(kill_descendants, child)
        deadline = time.monotonic() + TIMEOUT_S
        while not (samples_path.exists() and samples_path.stat().st_size):
            if not child.alive or time.monotonic() > deadline:
                raise RuntimeError(f"{peer} did not finish:\n{log_path.read_text()[-4000:]}")
            time.sleep(0.5)
        first, *_, last = json.loads(samples_path.read_text())[-round_count - 1 :]
    return {key: (last[key] - first[key]) / round_count for key in first}


def kill_descendants(child: ChildProcess) -> None:
    """Both peers start workers outside their process group."""
    with suppress(psutil.NoSuchProcess):
        for worker in psutil.Process(child.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    child.kill_group()


def measure_loopback() -> dict[str, object]:
    federation = "cpu", LOOPBACK_SITE_COUNT
    ours, flower = measure_crossmix(*federation, 200), measure_peer("flower", *federation, 4)
    flare = {"flare_collab": measure_peer("flare_collab", *federation, 200)} | {
        f"flare_fedavg_polling_{poll_s}": measure_peer("flare_fedavg", *federation, 40, poll_s=poll_s)
        for poll_s in FLARE_POLL_INTERVALS_S
    }
    return {
        "round_vs_flare": min(usage["wall_s"] for usage in flare.values()) / ours["wall_s"],
        "round_vs_flower": flower["wall_s"] / ours["wall_s"],
        "crossmix": ours,
        "flower": flower,
        **flare,
    }


def measure_wan() -> dict[str, object]:
    federation = "paper", WAN_SITE_COUNT
    ours = measure_crossmix(*federation, 1, is_shaped=True)
    flare = measure_peer("flare_collab", *federation, 3, is_shaped=True, dtype="float16")
    return {
        "wan_round_vs_flare": flare["wall_s"] / ours["wall_s"],
        "coordinator_cpu_vs_flare": flare["coordinator_cpu_s"] / ours["coordinator_cpu_s"],
        "crossmix": ours,
        "flare_collab_float16": flare,
    }


def measure_endurance(round_count: int) -> dict[str, object]:
    """Return, for each fifth of the rounds, the median round time and each role's median memory."""
    memory_mib: dict[str, list[int]] = {"run": [], "superlink": [], "site": []}

    def sample_memory(round: int) -> None:
        if round % max(round_count // 100, 1) == 0:
            children = {word: child for child in psutil.Process().children() for word in child.cmdline()}
            processes = psutil.Process(), children["crossmix_server.transport.superlink"], children["skip"]
            for samples, process in zip(memory_mib.values(), processes, strict=True):
                samples.append(process.memory_info().rss >> 20)

    def compute_medians(values: Any) -> list[float]:
        return [round(float(np.median(part)), 4) for part in np.array_split(values, 5)]

    study = StudyConfig.from_preset(holdout=0, training={"rounds": WARM_UP_ROUNDS + round_count})
    samples = sample_crossmix(
        study, LOOPBACK_SITE_COUNT, round_count, is_shaped=False, on_round=sample_memory
    )
    round_s = compute_medians(np.diff([sample.wall_s for sample in samples]))
    return {"round_s": round_s} | {
        f"{role}_mib": compute_medians(values) for role, values in memory_mib.items()
    }


def measure_scaling(*site_counts: int) -> dict[str, object]:
    return {str(site_count): measure_crossmix("cpu", site_count, 30) for site_count in site_counts}


MODES: dict[str, Callable[..., dict[str, object]]] = {
    "loopback": measure_loopback,
    "wan": measure_wan,
    "sites": measure_scaling,
    "endurance": measure_endurance,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("counts", type=int, nargs="*")
    options = parser.parse_args()
    print(json.dumps(MODES[options.mode](*options.counts), indent=2))
