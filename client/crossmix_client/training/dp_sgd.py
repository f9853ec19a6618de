"""Patient-level DP-SGD (Abadi et al. 2016), at a site whose policy or study asks for it."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform
from crossmix_client.privacy.dp_ledger import DpSgdLedger
from crossmix_client.privacy.dp_noise import NoisePlan
from crossmix_client.privacy.policy import DpSgdPolicy, RequestRejectedError
from crossmix_client.training.gradients import RoundGradient
from crossmix_client.training.local_sgd import LocalSgd
from crossmix_common.config.study import MAX_SITES, StudyConfig
from crossmix_common.protocol.messages.rounds import DpGuarantee
from crossmix_common.protocol.messages.setup import RejectionCode


@dataclass
class DpSgdBudget:
    """Charges the steps of `run` to the ledger in `home`. It refuses a run that it could not finish."""

    home: Path
    run: str
    study: StudyConfig
    plan: NoisePlan
    settings: DpSgdPolicy
    delta: float
    _covered_steps: int = 0
    _guarantee: DpGuarantee | None = None

    def charge_step(self, round: int) -> DpGuarantee:
        """Record a step before it is taken, and return the guarantee that the finished run will have."""
        ledger = DpSgdLedger.load(self.home)
        if not self._covered_steps or self._guarantee is None:
            step_count = self.study.training.rounds - round
            self._guarantee = self._require_budget(ledger.add_steps(self.run, self.plan.level, step_count))
            self._covered_steps = step_count
        self._covered_steps -= 1
        ledger.add_steps(self.run, self.plan.level, 1).save(self.home)
        return self._guarantee

    def _require_budget(self, ledger: DpSgdLedger) -> DpGuarantee:
        delta, colluding_peers = self.delta, self.settings.colluding_peers
        if (epsilon := ledger.compute_epsilon(delta, colluding_peers)) > self.settings.epsilon:
            raise RequestRejectedError(
                RejectionCode.BUDGET,
                f"This run would take DP-SGD to ε = {epsilon:.3g}, past epsilon={self.settings.epsilon:g} "
                "under [dp_sgd]. Raise that, or ask for fewer rounds or a lower dp_epsilon.",
            )
        run_limit = self.study.dp_epsilon
        if run_limit and (epsilon := ledger.compute_epsilon(delta, colluding_peers, self.run)) > run_limit:
            raise RequestRejectedError(
                RejectionCode.BUDGET,
                f"Repeated rounds would take this run to ε = {epsilon:.3g}, past dp_epsilon="
                f"{run_limit:g}. The coordinator can end it with `crossmix coordinator finish`.",
            )
        return DpGuarantee(
            epsilon=ledger.compute_epsilon(delta, 0, self.run),
            epsilon_under_collusion=ledger.compute_epsilon(delta, MAX_SITES, self.run),
            delta=delta,
        )


class DpSgd:
    """One step a round on a Poisson sample of patients, with clipped gradients and this site's noise."""

    def __init__(
        self, cohort: TrainingCohort, transform: BatchTransform, local_sgd: LocalSgd, budget: DpSgdBudget
    ) -> None:
        self._cohort, self._transform, self._local_sgd, self._budget = cohort, transform, local_sgd, budget
        self._patients = list(cohort.patients.values())
        # Never repeatable: the same noise on two different gradients could be subtracted.
        self._rng = np.random.default_rng()

    def compute_gradient(self, weights: Tensor, round: int) -> RoundGradient:
        """The loss and the actual batch size are left out, since they would bypass the noise."""
        guarantee = self._budget.charge_step(round)
        local_sgd, rng, plan, clip = self._local_sgd, self._rng, self._budget.plan, self._budget.settings.clip
        noise = rng.standard_normal(len(weights), np.float32) * np.float32(plan.level.own_multiplier * clip)
        total = torch.from_numpy(noise).to(local_sgd.device.torch_device)
        for patient in np.flatnonzero(rng.random(len(self._patients)) < plan.level.sampling_rate):
            batch = self._cohort.load_batch([rng.choice(self._patients[patient])])
            step = self._transform.transform_batch(batch, rng).apply_jitter(rng)
            gradient = local_sgd.compute_update(weights, [step], 0).gradient.nan_to_num_(0, 0, 0)
            total += gradient * (clip / gradient.norm().clamp_min(clip))
        return RoundGradient(
            total / plan.expected_batch_size, math.ceil(plan.expected_batch_size), dp_guarantee=guarantee
        )
