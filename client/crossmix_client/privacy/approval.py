"""A study waits at the site until its operator approves or rejects the study's fingerprint."""

from crossmix_client.privacy.approval_ledger import (
    Approval,
    ApprovalLedger,
    record_approval,
    record_rejection,
)
from crossmix_client.privacy.policy import (
    Policy,
    RequestRejectedError,
    add_approval,
    edit_policy,
    read_policy,
)
from crossmix_client.privacy.run_quota import RunQuota
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.protocol.messages import ProtocolVersionError, decode
from crossmix_common.protocol.messages.setup import RegisterRequest, RejectionCode

PENDING_FILE = "pending-study.msgpack"


def require_approval(home: SiteStateDirectory, request: RegisterRequest, policy: Policy) -> RunQuota:
    """Return the quota of an approved run. A study that needs a decision is stored for `site approve`.

    Raises:
        RequestRejectedError: The study is rejected or not approved, or its approval is used up.
    """
    if request.participants.get(home.name) != keys.encode_public_key(home.identity):
        raise RequestRejectedError(
            RejectionCode.NOT_APPROVED,
            "The study's participants do not include this site's key. Tell the coordinator.",
        )
    try:
        return _open_quota(home, request, policy)
    except RequestRejectedError:
        write_atomically(home.path / PENDING_FILE, request.encode())
        raise


def _open_quota(home: SiteStateDirectory, request: RegisterRequest, policy: Policy) -> RunQuota:
    fingerprint, ledger = request.fingerprint, ApprovalLedger.load(home.path)
    if fingerprint in ledger.rejected and fingerprint not in policy.studies:
        raise RequestRejectedError(
            RejectionCode.STUDY_REJECTED,
            "This site has rejected the study. To reverse that, run `crossmix site approve`.",
        )
    peers = set(map(keys.compute_fingerprint, request.participants.values()))
    if fingerprint not in policy.studies or not peers <= set(policy.peers):
        raise RequestRejectedError(
            RejectionCode.NOT_APPROVED,
            "A study is waiting for approval. Run `crossmix site approve` to see it.",
        )
    if fingerprint not in ledger.approvals:  # listed by hand or by an earlier release: its limits start now
        record_approval(
            home.path, fingerprint, Approval.from_limits(policy.approval_runs, policy.approval_days)
        )
    return RunQuota(home.path, fingerprint, request.run, request.study.end_date)


def read_pending_study(home: SiteStateDirectory) -> RegisterRequest:
    try:
        return decode((home.path / PENDING_FILE).read_bytes(), RegisterRequest)
    except (FileNotFoundError, ProtocolVersionError):  # one from before an upgrade will be sent again
        raise CrossmixError(
            f"No study has reached {home.name} yet. "
            "Keep `crossmix site run` going, and ask the coordinator to start the study."
        ) from None


def approve_study(
    home: SiteStateDirectory, request: RegisterRequest, typed_fingerprint: str, approval: Approval
) -> None:
    """Approve the study of `request` within the limits of `approval`, if its fingerprint was typed."""
    if not keys.matches_fingerprint(request.fingerprint, typed_fingerprint):
        raise CrossmixError(
            "The waiting study has another fingerprint, so it was not approved. Check for a typing error; "
            "if there is none, this site was shown other settings or participants than the other sites."
        )
    peers = map(keys.compute_fingerprint, request.participants.values())
    add_approval(home.path, request.fingerprint, peers, approval)


def reject_study(home: SiteStateDirectory, typed_fingerprint: str | None) -> str:
    """Reject the waiting study, or withdraw the approval of `typed_fingerprint`. Return the fingerprint."""
    studies = read_policy(home.path).studies
    approved = [study for study in studies if keys.matches_fingerprint(study, typed_fingerprint or "")]
    fingerprint = approved[0] if approved else read_pending_study(home).fingerprint
    if typed_fingerprint is not None and not keys.matches_fingerprint(fingerprint, typed_fingerprint):
        raise CrossmixError(
            f"No waiting or approved study has the fingerprint {typed_fingerprint}. "
            "Run `crossmix site approve` to see the waiting one."
        )
    record_rejection(home.path, fingerprint)
    edit_policy(home.path, studies=[study for study in studies if study != fingerprint])
    return fingerprint
