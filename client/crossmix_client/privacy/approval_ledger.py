"""The limits of each approval, and how much of them each run has used. Kept across restarts."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from crossmix_client.privacy.audit_log import append_event
from crossmix_client.state.json_store import JsonStore
from crossmix_common.core.schema import FrozenModel


class Approval(FrozenModel):
    expires_at: datetime
    max_runs: int
    runs: tuple[str, ...] = ()
    """The ids of the runs that have trained or scored under it."""

    @classmethod
    def from_limits(cls, max_runs: int, days: int) -> Self:
        return cls(expires_at=datetime.now(UTC) + timedelta(days=days), max_runs=max_runs)


class RunUsage(FrozenModel):
    next_round: dict[str, int] = Field(default_factory=dict)
    """By stage. Any earlier round may have been answered."""

    repeats: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """By stage and round, a digest of each request that repeated it."""

    scorings: tuple[str, ...] = ()
    """The digest of the weights in each scoring."""

    exceeded_limit: str = ""
    """Once a request has exceeded a limit, the site refuses the run until the approval is renewed."""


class ApprovalLedger(JsonStore):
    FILE = "approvals.json"

    version: Literal[1] = 1
    approvals: dict[str, Approval] = Field(default_factory=dict)
    """By study fingerprint. An approval counts only while the policy lists its fingerprint."""

    rejected: frozenset[str] = frozenset()
    """Study fingerprints."""

    usage: dict[str, RunUsage] = Field(default_factory=dict)
    """By run id."""

    finished: frozenset[str] = frozenset()
    """The ids of the runs whose final model has arrived."""


def record_approval(home: Path, fingerprint: str, approval: Approval) -> None:
    """Replace any earlier decision. The study's unfinished runs may then be retried and scored anew."""
    with ApprovalLedger.create_lock(home):
        ledger = ApprovalLedger.load(home)
        renewed_runs = ledger.approvals[fingerprint].runs if fingerprint in ledger.approvals else ()
        append_event(
            home,
            "StudyApproved",
            {"study": fingerprint, **approval.model_dump(mode="json", exclude={"runs"})},
        )
        ledger.save_changes(
            home,
            approvals={**ledger.approvals, fingerprint: approval},
            rejected=ledger.rejected - {fingerprint},
            usage={run: usage for run, usage in ledger.usage.items() if run not in renewed_runs},
        )


def record_rejection(home: Path, fingerprint: str) -> None:
    with ApprovalLedger.create_lock(home):
        ledger = ApprovalLedger.load(home)
        append_event(home, "StudyRejected", {"study": fingerprint})
        ledger.save_changes(home, rejected=ledger.rejected | {fingerprint})
