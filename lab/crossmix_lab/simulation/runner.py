"""The real coordinator and the real sites, in one process."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from cryptography.hazmat.primitives.asymmetric import ec

from crossmix_client.data.directories import list_subdirectories
from crossmix_client.data.parallel import get_worker_count
from crossmix_client.privacy.erasure import confirm_restore
from crossmix_client.privacy.minimums import NO_MINIMUMS, list_policy_refusals
from crossmix_client.privacy.policy import Policy, add_approval, edit_policy
from crossmix_client.runtime.handler import SiteHandler
from crossmix_client.runtime.states import Configured
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.state.secret import Secret
from crossmix_common.config.study import StudyConfig
from crossmix_common.core import keys, locks
from crossmix_common.core.device import Device
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.reuse import InputModel
from crossmix_common.monitoring.status import RunStatus
from crossmix_lab.simulation.grid import LocalGrid
from crossmix_server.runtime.controller import RunController
from crossmix_server.runtime.site_selection import select_participants
from crossmix_server.runtime.sweep import plan_runs
from crossmix_server.state.recorder import StatusCallback
from crossmix_server.state.run_store import RunStore

log = logging.getLogger(__name__)


def simulate(
    sites: Path,
    output_directory: Path,
    study: StudyConfig,
    callbacks: Sequence[StatusCallback] = (),
    models: Sequence[InputModel] = (),
    caches: Mapping[str, Path] | None = None,
) -> list[RunStore]:
    """Run `study` with every site in this process, and log what default policies would refuse.

    Args:
        sites: Holds one data directory for each site.
        output_directory: The run directory. The sites' state directories are kept in its `sites`.
        models: The weights of `study.models`.
        caches: By site, a cache of its prepared scans to start from. It is copied.

    Returns:
        The run, or each run of a sweep.
    """
    data = _find_site_directories(sites)
    locks.require_outside(output_directory, sites)
    runs = plan_runs(study, output_directory)
    for run_study, store in runs:
        _simulate_run(data, store, run_study, callbacks, models, caches or {})
    return [store for _, store in runs]


def _simulate_run(
    data: Mapping[str, Path],
    store: RunStore,
    study: StudyConfig,
    callbacks: Sequence[StatusCallback],
    models: Sequence[InputModel],
    caches: Mapping[str, Path],
) -> None:
    names = [name for name in select_participants(study, dict.fromkeys(data, b""), store) if name in data]
    logging.getLogger("crossmix_client").setLevel(logging.WARNING)  # the coordinator logs the same events
    with store.lock_for_study(study) as study:
        if store.is_finished:  # simulated sites keep no results, so there is nothing to deliver
            log.info("The run in %s has already finished.", store.path)
            return
        homes = [_open_home(store.path / "sites" / name, name) for name in names]
        site_keys = {home.name: keys.encode_public_key(home.identity) for home in homes}
        participants = select_participants(study, site_keys, store)
        for home in homes:
            if participants[home.name] != site_keys[home.name]:
                raise CrossmixError(
                    f"{home.path} no longer holds the site's key. Restore it, or give another --out."
                )
            _allow_study(home, study, participants)
            if home.name in caches:
                shutil.copytree(caches[home.name], home.cache, dirs_exist_ok=True)
        with _share_cores(len(homes)) as workers:
            handlers = [SiteHandler(home, data[home.name]) for home in homes]
            apps, callbacks = [handler.app for handler in handlers], [RefusalLogger(handlers), *callbacks]
            LocalGrid(apps, workers=workers).run_app(
                RunController(study, participants, store, callbacks, models).app
            )
        for home in homes:  # users share run directories, so they must not hold scans
            shutil.rmtree(home.cache)
            shutil.rmtree(home.path / "runs", ignore_errors=True)


class RefusalLogger:
    """A status callback that logs once, when training starts, what default policies would refuse."""

    def __init__(self, handlers: Sequence[SiteHandler]) -> None:
        self._handlers, self._has_logged = handlers, False

    def __call__(self, status: RunStatus) -> None:
        if self._has_logged or status.state != "training":
            return
        self._has_logged = True
        stage = next(h.state.stage for h in self._handlers if isinstance(h.state, Configured))
        for refusal in list_policy_refusals(stage.study, stage.classes, stage.manifests, Policy()):
            log.warning("Default policies would refuse this study. %s", refusal)


def _find_site_directories(sites: Path) -> dict[str, Path]:
    if not sites.is_dir():
        raise CrossmixError(f"{sites} is not a directory. Give one that holds a directory for each site.")
    directories = {path.name: path for path in list_subdirectories(sites)}
    if not directories:
        raise CrossmixError(f"{sites} holds no site. Lay it out as {sites}/<site>/<class>/<scan>.")
    return directories


def _open_home(path: Path, name: str) -> SiteStateDirectory:
    """Derive a new site's key from its name, so that a model's lineage recognizes it in later runs."""
    seed = hashlib.sha224(f"simulated identity {name}".encode()).digest()  # below the order of P-256
    identity = ec.derive_private_key(int.from_bytes(seed), ec.SECP256R1())
    return SiteStateDirectory.create_or_open(path, name, identity)


def _allow_study(home: SiteStateDirectory, study: StudyConfig, participants: dict[str, bytes]) -> None:
    """Approve the study and allow its training. Privacy noise and `min_patients` keep their defaults."""
    # The same on every machine, so that a simulation repeats. Nothing leaves the process.
    Secret(home.path, hashlib.sha256(f"simulated site {home.name}".encode()).digest())
    confirm_restore(home.path)  # a run directory may have been copied
    add_approval(
        home.path,
        study.compute_fingerprint(participants),
        map(keys.compute_fingerprint, participants.values()),
    )
    z, y, x = study.partners.shape
    edit_policy(
        home.path,
        exchanges=study.requested_exchanges,
        plugins=[name for _, name in study.list_plugins()],
        **NO_MINIMUMS,
        min_sites=1,
        min_patients_per_label=1,
        min_partner_group_size=study.partners.group,
        max_partner_voxels=z * y * x,
    )


@contextmanager
def _share_cores(site_count: int) -> Iterator[int]:
    """Yield the number of worker threads. Small batches run faster in parallel than split over cores."""
    threads = torch.get_num_threads()
    workers = 1 if Device.select_device().is_cuda else min(site_count, threads, get_worker_count())
    torch.set_num_threads(threads // workers)
    try:
        yield workers
    finally:
        torch.set_num_threads(threads)
