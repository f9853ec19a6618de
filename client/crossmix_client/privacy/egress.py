"""The policy check on everything that leaves a site. Every reply passes `release_message`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crossmix_client.privacy import audit_log
from crossmix_client.privacy.policy import POLICY_FILE, Policy, RequestRejectedError
from crossmix_common.protocol.messages import Message, decode
from crossmix_common.protocol.messages.results import EvaluateResponse
from crossmix_common.protocol.messages.rounds import MaskedUpdate
from crossmix_common.protocol.messages.setup import (
    Ack,
    Disclosure,
    IdentityResponse,
    PeerDataUpload,
    Rejection,
    RejectionCode,
    SignedManifest,
    SiteManifest,
)


@dataclass(frozen=True)
class EgressContext:
    run: str | None = None
    """The id of the approved run that the site has joined, if any."""

    summed_sites: int = 0
    """How many sites mask their values together with this reply."""

    summed_patients: int = 0
    """A lower bound on the distinct patients in a sum of updates."""

    training_patients: int = 0
    """How many patients this site trains on."""


def release_message(reply: Message, context: EgressContext, policy: Policy, home: Path) -> bytes:
    """Check `reply` against `policy`, append it to the audit log in `home`, and return it encoded.

    Raises:
        RequestRejectedError: The policy forbids the reply.
    """
    detail: dict[str, Any] = {}
    approved = context.run is not None
    match reply:
        case IdentityResponse() | Ack():  # the site's name and public key, or nothing
            pass
        case Rejection():  # one of a fixed list of codes
            detail["objection"] = reply.code
        case SignedManifest():  # class names, counts, a coarse profile of the scans, and a masking key
            _require_allowed(approved, "studies or peers")
            detail = {"training_patients": context.training_patients}
            if profile := decode(reply.manifest, SiteManifest).profile:
                covered_patients = min(profile.patient_minimum, context.training_patients)
                _require_allowed(covered_patients >= policy.min_patients, "min_patients")
                _require_allowed(policy.dp_sgd is None, "dp_sgd")
                detail["profile"] = profile.model_dump(mode="json")
        case PeerDataUpload():  # statistics and partners, encrypted for the peers
            _require_allowed(approved, "studies or peers")
            for disclosure in reply.contents:
                setting = find_policy_violation(disclosure, policy)
                _require_allowed(setting is None, setting)
            detail = {
                "to": sorted(reply.ciphertexts),
                "contents": [item.model_dump() for item in reply.contents],
            }
        case MaskedUpdate():  # a masked gradient, timings, and periodically a mean loss
            _require_allowed(approved, "studies or peers")
            _require_allowed(not policy.evaluation_only, "evaluation_only")
            _require_allowed(context.summed_sites >= policy.min_sites, "min_sites")
            _require_allowed(context.summed_patients >= policy.min_sum_patients, "min_sum_patients")
            _require_allowed(
                context.training_patients >= policy.min_training_patients, "min_training_patients"
            )
            if reply.telemetry and reply.telemetry.loss is not None:
                _require_allowed(policy.dp_sgd is None, "dp_sgd")
                _require_allowed(reply.telemetry.loss_patients >= policy.min_patients, "min_patients")
            detail = {
                "attempt": reply.attempt,
                "summed_sites": context.summed_sites,
                "summed_patients": context.summed_patients,
            }
        case EvaluateResponse():  # histograms of scores, masked unless they cover enough patients
            _require_allowed(approved, "studies or peers")
            _require_allowed(not reply.masked or context.summed_sites >= policy.min_sites, "min_sites")
            min_patients = reply.min_unmasked_patients
            _require_allowed(min_patients is None or min_patients >= policy.min_patients, "min_patients")
            detail = {"summed_sites": context.summed_sites, "fewest_patients": min_patients}
        case _:
            raise TypeError(f"A site never sends {reply.KIND}.")
    body = reply.encode()
    audit_log.append_entry(home, run=context.run, kind=reply.KIND, body=body, detail=detail)
    return body


def find_policy_violation(disclosure: Disclosure, policy: Policy) -> str | None:
    """Return the name of the policy setting that forbids sharing `disclosure`, or None."""
    rules = {"exchanges": disclosure.kind in policy.exchanges}
    if disclosure.kind == "partners":
        rules["dp_sgd"] = policy.dp_sgd is None
        rules["min_partner_group_size"] = disclosure.patients >= policy.min_partner_group_size
        rules["max_partner_voxels"] = disclosure.voxels <= policy.max_partner_voxels
    else:
        rules["min_patients"] = disclosure.patients >= policy.min_patients
        rules["epsilon"] = disclosure.epsilon is not None and disclosure.epsilon <= policy.epsilon
    return next((setting for setting, allowed in rules.items() if not allowed), None)


def _require_allowed(allowed: bool, setting: str | None) -> None:
    if not allowed:
        raise RequestRejectedError(
            RejectionCode.POLICY, f"A reply was withheld, since `{setting}` in {POLICY_FILE} forbids it."
        )
