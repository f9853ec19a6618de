"""What a site's operator reads before approving a study."""

import math
from datetime import date

from crossmix_client.data.cache import BYTES_PER_VOXEL
from crossmix_client.data.formatting import escape_unprintable
from crossmix_client.privacy.accountant import compute_next_epsilon, read_spent_epsilon
from crossmix_client.privacy.approval_ledger import Approval
from crossmix_client.privacy.plugins import require_plugins
from crossmix_client.privacy.policy import Policy
from crossmix_client.privacy.run_quota import MAX_REPEATS_PER_ROUND, MAX_SCORED_MODELS, MAX_SCORINGS
from crossmix_client.runtime.resources import MemoryEstimate, get_memory_bytes
from crossmix_client.runtime.study_roles import adapt_summary
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.config.methods import EXCHANGE_DESCRIPTIONS
from crossmix_common.config.study import StudyConfig
from crossmix_common.core import keys
from crossmix_common.core.device import Device
from crossmix_common.protocol.messages.setup import RegisterRequest

NOT_STATED = "not stated"
SUMMARIZED_SETTINGS = {
    "purpose",
    "investigator",
    "ethics_reference",
    "end_date",
    "kind",
    "models",
    "sweep",
    "name",
    "seed",
    "classes",
    "positive",
    "method",
    "preparation.shape",
    "preparation.lung_mask",
    "network.kind",
    "training.rounds",
    "training.batch_size",
}

Summary = dict[str, list[str]]
"""Lines of text, by heading."""


def summarize_study(
    home: SiteStateDirectory, request: RegisterRequest, policy: Policy, approval: Approval
) -> Summary:
    """Describe the study of `request`, and what approving it within the limits of `approval` allows."""
    study, training = request.study, request.study.training
    require_plugins(study, policy)  # the memory estimate builds the network
    runs, device = study.list_runs(), Device.select_device()
    distinct_runs = {(run.network, run.preparation): run for run in (study, *runs)}
    estimates = {key: MemoryEstimate.from_study(run) for key, run in distinct_runs.items()}
    memory = estimates[study.network, study.preparation]
    trains = any(policy.allows_training(home.name, run) for run in runs)
    memory_bytes = max(
        # The only site of one class takes half of the batch.
        estimates[run.network, run.preparation].compute_bytes(
            math.ceil(run.training.batch_size / 2) if trains else 1, device
        )
        for run in runs
    )
    classes = ", ".join(study.classes) or "all that the sites hold"
    model_count = study.count_scored_models(home.name)
    last_day = min(approval.expires_at.date(), study.end_date or date.max)
    summary = {
        "Study": [study.name],
        "Purpose": [study.purpose or NOT_STATED],
        "Investigator": [study.investigator or NOT_STATED],
        "Ethics reference": [study.ethics_reference or NOT_STATED],
        "End date": [str(study.end_date or NOT_STATED)],
        "Classes": [f"{classes}; {study.positive} against the others" if study.positive else classes],
        "This site": [
            f"trains, and holds out {study.holdout:.0%} of its patients for scoring"
            if trains
            else "only scores the model, on all its patients"
        ],
        "Method": [study.method],
        "Grid": [
            f"{' × '.join(map(str, study.preparation.shape))} voxels of "
            + ("the lungs" if study.preparation.lung_mask else "the whole scan")
        ],
        "Network": [f"{study.network.kind}, {memory.weight_count:,} weights"],
        "Training": [f"{training.rounds:,} rounds, batch size {training.batch_size} over all sites"],
        "Other settings": _list_changed_settings(study) or ["the defaults"],
        "Memory": [
            f"about {memory_bytes / 1e9:,.1f} GB of {get_memory_bytes(device) / 1e9:,.1f} GB ({device})"
        ],
        "Disk": [f"{BYTES_PER_VOXEL * math.prod(study.preparation.shape) / 1e6:,.2f} MB for each scan"],
        "Sends": _list_disclosures(study, policy, trains=trains),
        "Privacy cost": _describe_privacy_cost(home, study, policy) if trains else ["none"],
        "Approval": [
            f"runs, with any seed: {approval.max_runs}, until {last_day}",
            f"in each run: every round once and up to {MAX_REPEATS_PER_ROUND} retries; "
            f"{model_count * MAX_SCORINGS} scorings of at most {model_count * MAX_SCORED_MODELS} models",
        ],
        "Sites": [f"{keys.compute_fingerprint(key)}  {name}" for name, key in request.participants.items()],
        "Fingerprint": [request.fingerprint],
    }
    return adapt_summary(summary, study, home.name)


def format_summary(summary: Summary) -> str:
    width = max(map(len, summary)) + 2
    return "\n".join(
        f"{'' if index else heading:<{width}}{escape_unprintable(line)}"
        for heading, lines in summary.items()
        for index, line in enumerate(lines)
    )


def _list_changed_settings(study: StudyConfig) -> list[str]:
    """Return every setting that the fingerprint covers and that differs from the default preset."""
    defaults = StudyConfig.from_preset().flatten_settings()
    return [
        f"{key} = {value!r}"
        for key, value in study.flatten_settings().items()
        if value != defaults.get(key) and key not in SUMMARIZED_SETTINGS
    ]


def _list_disclosures(study: StudyConfig, policy: Policy, *, trains: bool) -> list[str]:
    lines = [
        "to the coordinator and the sites: counts of scans and patients by class, keyed hashes that detect "
        "shared scans, and histograms of scores, demographics and densities over "
        f"{policy.min_patients} patients or more"
    ]
    if not trains:
        return lines
    lines.append(
        f"to the coordinator: masked model updates, readable only as a sum over {policy.min_sites} sites "
        f"and {policy.min_sum_patients} patients or more"
    )
    return lines + [
        f"to the other sites: {EXCHANGE_DESCRIPTIONS[kind]}"
        if kind in policy.exchanges
        else f'withheld until the policy\'s exchanges list "{kind}": {EXCHANGE_DESCRIPTIONS[kind]}'
        for kind in study.requested_exchanges
    ]


def _describe_privacy_cost(home: SiteStateDirectory, study: StudyConfig, policy: Policy) -> list[str]:
    release_count = len({*study.requested_exchanges} & {*policy.exchanges} - {"partners"})
    return [
        f"statistics: ε = {read_spent_epsilon(home.path, policy):.2f} of {policy.epsilon:g} is spent; "
        f"at most {compute_next_epsilon(home.path, policy, release_count):.2f} after a run. "
        "A statistic that was shared before is free",
        f"training: {_describe_dp_sgd(study, policy)}",
    ]


def _describe_dp_sgd(study: StudyConfig, policy: Policy) -> str:
    limits = [f"ε = {study.dp_epsilon:g} for each run"] if study.dp_epsilon else []
    limits += [f"at most ε = {policy.dp_sgd.epsilon:g} over all runs"] if policy.dp_sgd else []
    return f"DP-SGD with {', and '.join(limits)}" if limits else "no differential privacy"
