"""Counting a run's rounds and scorings against the approval that covers it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

from crossmix_client.privacy.approval_ledger import ApprovalLedger, RunUsage
from crossmix_client.privacy.policy import RequestRejectedError
from crossmix_common.evaluation.report import REPORT_FILE
from crossmix_common.protocol.messages import Array
from crossmix_common.protocol.messages.rounds import TrainRequest
from crossmix_common.protocol.messages.setup import RejectionCode

MAX_REPEATS_PER_ROUND = 5
"""A round is repeated when a site drops out, or when the run resumes from a checkpoint."""

EXTRA_REPEATS = 100
"""A run may repeat this many rounds in total, plus as many as it has reached."""

MAX_SCORED_MODELS = 2
MAX_SCORINGS = 10

RESERVED_ROUNDS = 10
"""Rounds are recorded this many ahead, which saves a disk write in each. A restart counts them as used."""

DIGEST_CHARACTERS = 32


class RunQuota:
    """What a site may still answer in one run.

    Args:
        fingerprint: Of the run's study. The ledger in `home` must hold an approval for it.
        end_date: The study's last day, in UTC.

    Raises:
        RequestRejectedError: The approval has expired, or other runs have used it up.
    """

    def __init__(self, home: Path, fingerprint: str, run: str, end_date: date | None = None) -> None:
        self._end_date = end_date
        self._home, self._fingerprint, self._run = home, fingerprint, run
        ledger = ApprovalLedger.load(home)
        # Earlier releases kept no ledger, but they did store the results.
        self.is_finished = run in ledger.finished or (home / "runs" / run / REPORT_FILE).exists()
        self._approval = ledger.approvals[fingerprint]
        usage = ledger.usage.get(run, RunUsage())
        self._next_round, self._reserved_until = dict(usage.next_round), dict(usage.next_round)
        self._exceeded_limit = usage.exceeded_limit
        if not self.is_finished:
            self._require_approval()

    def charge_round(self, stage: str, request: TrainRequest, batch_key: bytes | None = None) -> None:
        """Record a round before it is answered.

        Args:
            batch_key: Identifies the batches, if they and `request` alone determine the sum. Repeating both
                reveals nothing new, so a peer that keeps crashing does not use up the approval.
        """
        self._require_approval()
        if request.round < self._next_round.get(stage, 0):
            self._charge_repeat(stage, request, batch_key)
            return
        if request.round >= self._reserved_until.get(stage, 0):
            reserved_until = request.round + RESERVED_ROUNDS
            with self._update_usage() as usage:
                usage["next_round"] |= {stage: reserved_until}
            self._reserved_until[stage] = reserved_until
        self._next_round[stage] = request.round + 1

    def charge_scoring(self, weights: Array, model_count: int = 1) -> None:
        """Record a scoring of `weights` before it is answered. The limits apply `model_count` times."""
        max_scorings, max_models = model_count * MAX_SCORINGS, model_count * MAX_SCORED_MODELS
        self._require_approval()
        with self._update_usage() as usage:
            usage["scorings"] += (hashlib.sha256(weights.data).hexdigest()[:DIGEST_CHARACTERS],)
            if len(usage["scorings"]) > max_scorings or len(set(usage["scorings"])) > max_models:
                usage["exceeded_limit"] = (
                    f"allows a run {max_scorings} scorings of at most {max_models} models"
                )

    def require_unfinished(self) -> None:
        if self.is_finished:
            raise RequestRejectedError(
                RejectionCode.FINISHED, "Refused a request to train or score in a run that has finished."
            )

    def finish_run(self) -> None:
        """From now on, the site only accepts another delivery of the results."""
        with ApprovalLedger.create_lock(self._home):
            ledger = ApprovalLedger.load(self._home)
            ledger.save_changes(
                self._home,
                finished=ledger.finished | {self._run},
                usage={run: usage for run, usage in ledger.usage.items() if run != self._run},
            )
        self.is_finished = True

    def _charge_repeat(self, stage: str, request: TrainRequest, batch_key: bytes | None) -> None:
        digest, round_key = "", f"{stage} {request.round}"
        if batch_key is not None:
            body = request.model_copy(update={"attempt": 0}).encode()
            digest = hashlib.sha256(batch_key + body).hexdigest()[:DIGEST_CHARACTERS]
        with self._update_usage() as usage:
            repeats = usage["repeats"]
            if digest and digest in repeats.get(round_key, ()):
                return
            repeats[round_key] = (*repeats.get(round_key, ()), digest)
            if len(repeats[round_key]) > MAX_REPEATS_PER_ROUND:
                usage["exceeded_limit"] = f"allows {MAX_REPEATS_PER_ROUND} repeats of round {request.round}"
            if sum(map(len, repeats.values())) > (limit := sum(self._next_round.values()) + EXTRA_REPEATS):
                usage["exceeded_limit"] = f"allows this run {limit} repeated rounds"

    def _require_approval(self) -> None:
        self.require_unfinished()
        approval = self._approval
        if self._end_date and datetime.now(UTC).date() > self._end_date:
            raise RequestRejectedError(
                RejectionCode.STUDY_ENDED,
                f"The study's end_date={self._end_date} has passed. Start a study with a later one.",
            )
        if self._exceeded_limit:
            raise _build_exhausted_error(self._exceeded_limit)
        if datetime.now(UTC) >= approval.expires_at:
            raise _build_exhausted_error(f"expired on {approval.expires_at:%Y-%m-%d}")
        if len({*approval.runs, self._run}) > approval.max_runs:
            raise _build_exhausted_error(f"allows {approval.max_runs} runs, and this is another")

    @contextmanager
    def _update_usage(self) -> Iterator[dict[str, Any]]:
        """Yield the run's usage to be changed, save it, and raise if it then exceeds a limit."""
        with ApprovalLedger.create_lock(self._home):
            ledger = ApprovalLedger.load(self._home)
            self._approval = approval = ledger.approvals[self._fingerprint]
            self._require_approval()
            yield (usage := ledger.usage.get(self._run, RunUsage()).model_dump())
            runs = tuple(sorted({*approval.runs, self._run}))
            ledger.save_changes(
                self._home,
                approvals={**ledger.approvals, self._fingerprint: approval.model_copy(update={"runs": runs})},
                usage={**ledger.usage, self._run: RunUsage(**usage)},
            )
        self._exceeded_limit = usage["exceeded_limit"]
        self._require_approval()


def _build_exhausted_error(limit: str) -> RequestRejectedError:
    return RequestRejectedError(
        RejectionCode.APPROVAL_EXHAUSTED,
        f"The study's approval {limit}. Ask the coordinator why it needs more, then run "
        "`crossmix site approve` to renew it.",
    )
