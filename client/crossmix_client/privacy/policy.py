"""The site's policy file. Nothing that the coordinator sends can change it."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import BeforeValidator, Field

from crossmix_client.privacy.approval_ledger import Approval, record_approval
from crossmix_client.privacy.audit_log import append_event
from crossmix_client.state.json_store import JsonStore
from crossmix_common.config import migrations
from crossmix_common.config.methods import Exchange
from crossmix_common.config.study import MAX_SITES, StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.core.schema import FrozenModel, fold_case
from crossmix_common.protocol.enrollment import TomlDocument
from crossmix_common.protocol.messages.setup import DpSgdTerms, RejectionCode

POLICY_FILE = "policy.toml"
MAX_APPROVAL_RUNS = 1000
MAX_APPROVAL_DAYS = 3650

TEMPLATE = """\
# What may leave this site. Changes apply from the next message.
version = 1

# Fingerprints of approved studies and of their sites' keys. `crossmix site approve` adds to both.
studies = []
peers = []

# How many runs an approval covers, and for how many days, unless `crossmix site approve` says otherwise.
approval_runs = 3
approval_days = 90

# "style" and "codes" are statistics with privacy noise. Add "partners" to share low-resolution
# averages of groups of patients with the peers. Partners are patient data.
exchanges = ["style", "codes"]

# The minimum number of patients behind any statistic, loss or score.
min_patients = 20

# The minimum number of patients that this site trains on, after the holdout.
min_training_patients = 10

# The minimum number of distinct patients, over all sites, in a sum of updates.
min_sum_patients = 16

# The minimum number of patients in a class that the study does not name. Rarer labels are excluded.
min_patients_per_label = 5

# The minimum number of sites in a sum of updates. With two, each can compute the other's update.
min_sites = 3

# The minimum number of patients averaged into a partner, and its maximum size.
min_partner_group_size = 10
max_partner_voxels = 32768

# The privacy budget of each patient, over all the statistics that the site ever shares.
epsilon = 8.0
delta = 1e-5

# The installed plug-in networks and methods that a study may use, by name.
plugins = []

# Score models, and never train them.
evaluation_only = false

# Take part through Flower's own SuperNode, which runs whatever code the coordinator sends.
stock_supernode = false

# Patient-level DP-SGD, with a budget of its own that is kept across runs. It costs accuracy.
# [dp_sgd]
# epsilon = 8.0
# noise_multiplier = 2.0
# clip = 1.0
# The budget holds against the coordinator together with this many other sites. Without this key it
# holds against all of them, and the site adds all the noise that it needs itself.
# colluding_peers = 0
"""

Fingerprint = Annotated[str, BeforeValidator(fold_case), Field(pattern=r"^[0-9a-f]{4}(-[0-9a-f]{4}){7}$")]


class RequestRejectedError(CrossmixError):
    """The site refuses a request. Only `code` goes to the coordinator; `text` goes to the site's log."""

    def __init__(self, code: RejectionCode, text: str) -> None:
        super().__init__(text)
        self.code = code


class DpSgdPolicy(FrozenModel):
    """Patient-level DP-SGD, with a budget of its own that is kept across runs."""

    epsilon: Annotated[float, Field(gt=0)]
    noise_multiplier: Annotated[float, Field(ge=0.3)] = 2.0
    """Used when the study does not set `dp_epsilon`."""

    clip: Annotated[float, Field(gt=0)] = 1.0
    colluding_peers: Annotated[int, Field(ge=0, le=MAX_SITES)] = MAX_SITES


class Policy(TomlDocument):
    studies: tuple[Fingerprint, ...] = ()
    peers: tuple[Fingerprint, ...] = ()
    approval_runs: Annotated[int, Field(ge=1, le=MAX_APPROVAL_RUNS)] = 3
    approval_days: Annotated[int, Field(ge=1, le=MAX_APPROVAL_DAYS)] = 90
    exchanges: tuple[Annotated[Exchange, BeforeValidator(fold_case)], ...] = ("style", "codes")
    min_patients: Annotated[int, Field(ge=1)] = 20
    min_training_patients: Annotated[int, Field(ge=1)] = 10
    min_sum_patients: Annotated[int, Field(ge=1)] = 16
    min_patients_per_label: Annotated[int, Field(ge=1)] = 5
    min_sites: Annotated[int, Field(ge=1, le=MAX_SITES)] = 3
    min_partner_group_size: Annotated[int, Field(ge=1)] = 10
    max_partner_voxels: Annotated[int, Field(ge=1)] = 32768
    epsilon: Annotated[float, Field(gt=0, le=100)] = 8.0
    delta: Annotated[float, Field(gt=0, le=0.01)] = 1e-5
    plugins: tuple[Annotated[str, BeforeValidator(fold_case)], ...] = ()
    evaluation_only: bool = False
    stock_supernode: bool = False
    dp_sgd: DpSgdPolicy | None = None

    def adapt_to_study(self, study: StudyConfig) -> Self:
        """Return this policy with DP-SGD on if `study` asks for it, then without a limit across runs."""
        if study.dp_epsilon is None or self.dp_sgd:
            return self
        return self.model_copy(
            update={"dp_sgd": DpSgdPolicy.model_construct(epsilon=math.inf, colluding_peers=0)}
        )

    @property
    def dp_sgd_terms(self) -> DpSgdTerms | None:
        if self.dp_sgd is None:
            return None
        return DpSgdTerms(delta=self.delta, **self.dp_sgd.model_dump(exclude={"epsilon"}))

    def allows_training(self, site: str, study: StudyConfig) -> bool:
        return not self.evaluation_only and study.is_training_site(site)

    @classmethod
    def migrate_values(cls, values: dict[str, Any], path: Path) -> dict[str, Any]:
        return migrations.migrate_policy(values, path)


class AuditedPolicy(JsonStore):
    """The policy as the audit log last recorded it."""

    FILE = "policy-audited.json"

    version: Literal[1] = 1
    settings: dict[str, Any] = Field(default_factory=dict)


def audit_policy(home: Path, policy: Policy) -> None:
    """Append to the audit log the settings of `policy` that have changed: the first time, all of them."""
    settings = policy.model_dump(mode="json")
    with AuditedPolicy.create_lock(home):
        audited = AuditedPolicy.load(home).settings
        changes = {key: value for key, value in settings.items() if (key, value) not in audited.items()}
        if changes:
            append_event(home, "PolicyChanged", changes)
            AuditedPolicy(settings=settings).save(home)


def read_policy(home: Path) -> Policy:
    """Read the policy in `home`. If there is none, write the default one, which approves nothing."""
    path = home / POLICY_FILE
    if not path.exists():
        write_atomically(path, TEMPLATE.encode())
    return Policy.read(path)


def edit_policy(home: Path, **changes: Any) -> None:
    """Set the keys in `changes`, and keep the file's comments."""
    Policy.validate_input(read_policy(home).model_dump() | changes, "The new policy")
    document = tomlkit.parse(migrations.migrate_policy_text((home / POLICY_FILE).read_text("utf-8-sig")))
    document.update(changes)
    write_atomically(home / POLICY_FILE, tomlkit.dumps(document).encode())
    audit_policy(home, read_policy(home))


def add_approval(home: Path, study: str, peers: Iterable[str], approval: Approval | None = None) -> None:
    """Approve a study, or renew its approval.

    Args:
        study: The study's fingerprint.
        peers: The fingerprints of its sites' keys.
        approval: Its limits. By default, the policy's.
    """
    policy = read_policy(home)
    record_approval(home, study, approval or Approval.from_limits(policy.approval_runs, policy.approval_days))
    edit_policy(home, studies=sorted({*policy.studies, study}), peers=sorted({*policy.peers, *peers}))
