"""A real federation on this machine: a SuperLink, and a `crossmix site run` process for each site."""

import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from crossmix_client.data.parallel import get_worker_count
from crossmix_client.privacy.policy import add_approval
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.config.study import StudyConfig
from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.monitoring.status import RunStatus
from crossmix_server.runtime.controller import RunController
from crossmix_server.runtime.site_selection import select_participants
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.state.recorder import StatusCallback
from crossmix_server.state.run_store import RunStore
from crossmix_server.transport.app_runner import run_server_app
from crossmix_server.transport.child_process import ChildProcess
from crossmix_server.transport.supervisor import run_services


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class LoopbackFederation(ExitStack):
    """Enrolls a site for each data directory in `data`, with all state under `directory`.

    Leaving the `with` block ends every process that it started.
    """

    def __init__(self, directory: Path, data: Mapping[str, Path]) -> None:
        super().__init__()
        self.coordinator = CoordinatorStateDirectory.create_or_update(
            directory / "coordinator", "127.0.0.1", find_free_port()
        )
        self.homes = {name: SiteStateDirectory(directory / "sites" / name) for name in data}
        self.children: dict[str, ChildProcess] = {}
        self._data = data
        for name, home in self.homes.items():
            self.coordinator.admit_site(home.join_coordinator(self.coordinator.create_invitation(name)))

    def approve_study(self, study: StudyConfig) -> dict[str, bytes]:
        participants = select_participants(study, self.coordinator.read_admitted_keys())
        for home in self.homes.values():
            add_approval(
                home.path,
                study.compute_fingerprint(participants),
                map(keys.compute_fingerprint, participants.values()),
            )
        return participants

    def start_site(self, name: str) -> ChildProcess:
        home, threads = self.homes[name], max(1, get_worker_count() // len(self.homes))
        site = [
            "crossmix",
            "site",
            "run",
            "--home",
            str(home.path),
            "--data",
            str(self._data[name].absolute()),
        ]
        # The sites share this machine, so they must not all take its cores, or one metrics port.
        command = [
            "env",
            "-u",
            "CROSSMIX_METRICS_PORT",
            "no_proxy=*",
            f"OMP_NUM_THREADS={threads}",
            sys.executable,
            "-P",
            "-m",
        ]
        with (home.path / "site.log").open("a") as log:
            self.children[name] = child = ChildProcess([*command, *site], output=log)
        self.callback(child.kill_group)
        return child

    def run_study(
        self, study: StudyConfig, output_directory: Path, callbacks: Sequence[StatusCallback] = ()
    ) -> None:
        """Start the SuperLink and the sites, and run `study` to its end."""
        store = RunStore(output_directory)
        with store.lock_for_study(study) as study, run_services(self.coordinator, gateway=False):
            participants = self.approve_study(study)
            for name in participants:
                self.start_site(name)
            run_server_app(
                RunController(study, participants, store, [*callbacks, self._require_sites]).app,
                self.coordinator,
            )

    def _require_sites(self, status: RunStatus) -> None:
        """Fail when a site's process has exited, since nothing would restart it."""
        for name, child in self.children.items():
            if status.state == "waiting" and not child.alive:
                raise CrossmixError(f"Site {name} has exited. {self.homes[name].path / 'site.log'} says why.")
