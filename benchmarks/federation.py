"""The federation that the network benchmarks share: real site processes, the SuperLink and the gateway."""

import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch

from crossmix_client.privacy.minimums import NO_MINIMUMS
from crossmix_client.privacy.policy import add_approval, edit_policy
from crossmix_client.runtime.handler import SiteHandler
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.training.gradients import MinibatchGradients, RoundGradient
from crossmix_client.transport.agent import run_agent
from crossmix_common.config.study import StudyConfig
from crossmix_common.core import keys
from crossmix_common.core.errors import RunStoppedError
from crossmix_common.models.registry import build_classifier
from crossmix_lab.simulation.loopback import find_free_port
from crossmix_lab.simulation.shaped_link import ShapedLink
from crossmix_lab.synthetic import cohort
from crossmix_server.aggregation.round_loop import RoundLoop
from crossmix_server.runtime.controller import RunController
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.state.run_store import RunStore
from crossmix_server.transport.app_runner import run_server_app
from crossmix_server.transport.child_process import ChildProcess
from crossmix_server.transport.supervisor import run_services

MEGABITS_PER_S, ROUND_TRIP_S = 100, 0.04
GRADIENT_SCALE = 1e-3


@dataclass(frozen=True)
class Usage:
    """Cumulative counters."""

    wall_s: float
    coordinator_cpu_s: float
    """Of the run, the SuperLink and the gateway."""
    site_cpu_s: float
    """The mean over the sites."""
    site_bytes: int
    """Of the busiest site in both directions, including TLS and HTTP. Counted only on shaped links."""


def count_weights(study: StudyConfig) -> int:
    return sum(parameter.numel() for parameter in build_classifier(study.network, 2).parameters())


def write_placeholder_sites(directory: Path, site_count: int) -> dict[str, Path]:
    """Write one synthetic chest for each site, for measurements that do not depend on the scans."""
    sites = {f"site{index}": directory / f"site{index}" for index in range(site_count)}
    scanner = next(iter(cohort.SITES.values())).scanner
    for index, path in enumerate(sites.values()):
        cohort.write_scans(path, np.random.default_rng(index), ("covid", "normal")[index % 2], [scanner])
    return sites


def run_federation(
    study: StudyConfig,
    sites: Mapping[str, Path],
    directory: Path,
    *,
    is_shaped: bool,
    skip_gradients: bool,
    max_rounds: int | None = None,
    on_round: Callable[[int], None] = lambda round: None,
) -> list[Usage]:
    """Run `study` in `directory`/run. Return the usage at the start, after each round and at the end.

    Args:
        sites: Data directories by site name.
        is_shaped: Give each site its own link of `MEGABITS_PER_S` and `ROUND_TRIP_S`.
        skip_gradients: Sites use a fixed gradient. They still compress, mask and audit it.
        max_rounds: Stop after this many rounds, without evaluation.
    """
    coordinator = CoordinatorStateDirectory.create_or_update(
        directory / "coordinator", "127.0.0.1", find_free_port()
    )
    homes, store = (
        [SiteStateDirectory(directory / "homes" / name) for name in sites],
        RunStore(directory / "run"),
    )
    links, site_processes, samples = [], [], []
    with ExitStack() as stack:
        for name, home in zip(sites, homes, strict=True):
            invitation = coordinator.create_invitation(name)
            if is_shaped:
                links.append(stack.enter_context(ShapedLink(invitation.port, MEGABITS_PER_S, ROUND_TRIP_S)))
                invitation = invitation.model_copy(update={"port": links[-1].port})
            coordinator.admit_site(home.join_coordinator(invitation))
        participants = coordinator.read_admitted_keys()
        services = stack.enter_context(run_services(coordinator, gateway=True))
        environment = ["env", "no_proxy=*", f"OMP_NUM_THREADS={max(1, (os.cpu_count() or 1) // len(sites))}"]
        for home, data in zip(homes, sites.values(), strict=True):
            fingerprints = map(keys.compute_fingerprint, participants.values())
            add_approval(home.path, study.compute_fingerprint(participants), fingerprints)
            edit_policy(home.path, min_sites=2, min_patients_per_label=1, **NO_MINIMUMS)
            arguments = [home.path, data.absolute(), "skip" if skip_gradients else "compute"]
            child = ChildProcess([*environment, sys.executable, __file__, *map(str, arguments)])
            stack.callback(child.kill_group)
            site_processes.append(psutil.Process(child.process.pid))

        def sample_usage() -> None:
            relay_s = sum(link.cpu_s for link in links)  # their threads belong to this process
            samples.append(
                Usage(
                    time.perf_counter(),
                    time.process_time() - relay_s + sum(map(read_cpu_s, service_processes)),
                    sum(map(read_cpu_s, site_processes)) / len(sites),
                    max((link.upload.byte_count + link.download.byte_count for link in links), default=0),
                )
            )

        def run_sampled_round(*arguments: Any) -> None:
            run_round(*arguments)
            sample_usage()
            on_round(len(samples) - 1)
            if len(samples) - 1 == max_rounds:
                raise RunStoppedError("The benchmark has enough rounds.")

        roots = [psutil.Process(service.pid) for service in services]
        time.sleep(0.5)  # nginx starts its worker after it writes its pid file
        service_processes = [process for root in roots for process in (root, *root.children())]
        run_round = RoundLoop._run_round
        sample_usage()
        with (
            store.lock_for_study(study),
            mock.patch.object(RoundLoop, "_run_round", run_sampled_round),
            suppress(RunStoppedError),
        ):
            run_server_app(RunController(study, participants, store).app, coordinator)
        sample_usage()
    return samples


def read_cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def run_site(home: SiteStateDirectory, data: Path, *, skip_gradients: bool) -> None:
    gradients: list[torch.Tensor] = []

    def get_fixed_gradient(source: MinibatchGradients, weights: torch.Tensor, round: int) -> RoundGradient:
        if not gradients:
            gradients.append(GRADIENT_SCALE * torch.randn_like(weights))
        return RoundGradient(gradients[0], volume_count=0)

    with ExitStack() as stack:
        if skip_gradients:
            stack.enter_context(mock.patch.object(MinibatchGradients, "compute_gradient", get_fixed_gradient))
        run_agent(SiteHandler(home, data).app, home)


if __name__ == "__main__":
    run_site(SiteStateDirectory(Path(sys.argv[1])), Path(sys.argv[2]), skip_gradients=sys.argv[3] == "skip")
