"""Tiny federations under policies of the test's choosing, with every message that left a site."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np
import torch
from scipy import ndimage

from crossmix_client.privacy.minimums import NO_MINIMUMS
from crossmix_client.privacy.policy import add_approval, edit_policy
from crossmix_client.runtime.handler import SiteHandler
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.state.secret import Secret
from crossmix_common.config.classes import Classes
from crossmix_common.core import keys
from crossmix_common.core.device import Device
from crossmix_common.evaluation.report import Report
from crossmix_common.models.artifact import Model
from crossmix_common.protocol.messages.results import EvaluateResponse
from crossmix_lab.simulation.grid import LocalGrid
from crossmix_server.runtime.controller import RunController
from crossmix_server.state.run_store import RunStore
from support.tiny import tiny_study, write_scans

CPU = Device(torch.device("cpu"), bfloat16=False)
ODD_CLASS = "=<i>$x^$@a"
ODD_SITE = '<img src=x onerror="document.title=1">'


@dataclass
class Outcome:
    directory: RunStore
    homes: dict
    replies: dict

    @property
    def report(self):
        return Report.model_validate_json((self.directory.path / "report.json").read_bytes())

    def scores_of(self, site):
        return next(reply for reply in self.replies[site] if isinstance(reply, EvaluateResponse))


def write_federation(root, sites):
    for seed, (site, counts) in enumerate(sites.items()):
        for label, count in counts.items():
            write_scans(root / "sites" / site, label, count, seed)


def write_noise(directory, label, blur, seed):
    """One body again and again, so that classes differ by their scanner alone."""
    rng = np.random.default_rng(seed)
    body = ndimage.gaussian_filter(np.random.default_rng(100).normal(0, 500, (16, 12, 8)), 2)
    (directory / label).mkdir(parents=True)
    for index in range(60):
        hu = -650 + body + ndimage.gaussian_filter(rng.normal(0, 60, body.shape), blur)
        image = nib.Nifti1Image(hu.astype(np.int16), np.diag([-5.0, -5.0, 10.0, 1.0]))
        nib.save(image, directory / label / f"{index}.nii")


def run_federation(root, study, policies=None, run_name="run", **policy):
    """Run the sites in `root/sites`. `policies` holds exceptions, by site."""
    names = sorted(path.name for path in (root / "sites").iterdir())
    homes = {name: SiteStateDirectory.create_or_open(root / "homes" / name, name) for name in names}
    participants = {name: keys.encode_public_key(home.identity) for name, home in homes.items()}
    outcome, apps = Outcome(RunStore(root / run_name), homes, {name: [] for name in names}), []
    for name, home in homes.items():
        Secret(home.path, name.encode().ljust(32)[:32])
        add_approval(
            home.path,
            study.compute_fingerprint(participants),
            map(keys.compute_fingerprint, participants.values()),
        )
        edit_policy(
            home.path,
            **{"min_patients_per_label": 1, **NO_MINIMUMS, **policy, **(policies or {}).get(name, {})},
        )
        callback = lambda reply, size, name=name: outcome.replies[name].append(reply)  # noqa: E731
        apps.append(SiteHandler(home, root / "sites" / name, [callback]).app)
    with outcome.directory.lock_for_study(study):
        LocalGrid(apps).run_app(RunController(study, participants, outcome.directory).app)
    return outcome


def random_model(trained, positive=None):
    study = tiny_study()
    model = Model(Classes(trained=trained, positive=positive), study.preparation, study.network, CPU)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.network.parameters():
            parameter.normal_(0, 0.5, generator=generator)
    return model
