from contextlib import suppress

import pytest

from crossmix_client.privacy.approval_ledger import Approval, record_approval
from crossmix_client.privacy.policy import RequestRejectedError
from crossmix_client.privacy.run_quota import EXTRA_REPEATS, MAX_REPEATS_PER_ROUND, RunQuota
from crossmix_common.protocol.messages import Array, decode
from crossmix_common.protocol.messages.results import EvaluateRequest
from crossmix_common.protocol.messages.rounds import MaskedUpdate, TrainRequest
from crossmix_common.protocol.messages.setup import (
    RegisterRequest,
    Rejection,
    RejectionCode,
)
from support.local import CONTEXT, LocalFederation
from support.tiny import tiny_study


@pytest.fixture
def open_quota(tmp_path):
    """Each call stands for a restart of the site."""
    record_approval(tmp_path, "study", Approval.from_limits(max_runs=1, days=1))
    return lambda: RunQuota(tmp_path, "study", "run")


def build_request(round, attempt=1):
    return TrainRequest(attempt=attempt, round=round)


def test_repeats_of_a_round_are_bounded_across_restarts(tmp_path, open_quota):
    for _ in range(1 + MAX_REPEATS_PER_ROUND):
        open_quota().charge_round("classifier", build_request(0))
    with pytest.raises(RequestRejectedError, match="5 repeats of round 0"):
        open_quota().charge_round("classifier", build_request(0))
    with pytest.raises(RequestRejectedError, match="5 repeats of round 0"):
        open_quota()
    record_approval(tmp_path, "study", Approval.from_limits(max_runs=1, days=1))
    open_quota().charge_round("classifier", build_request(0))


def test_a_repeat_with_the_same_batches_and_weights_is_free(open_quota):
    for attempt in range(20):
        open_quota().charge_round("classifier", build_request(0, attempt), b"same batches")
    with pytest.raises(RequestRejectedError):
        for attempt in range(20):
            open_quota().charge_round("classifier", build_request(0), bytes([attempt]))


def test_repeated_rounds_are_bounded_in_total(open_quota):
    quota, answered_count = open_quota(), 0
    with suppress(RequestRejectedError):
        for round in [*range(40)] * MAX_REPEATS_PER_ROUND:
            quota.charge_round("classifier", build_request(round))
            answered_count += 1
    assert answered_count == 2 * 40 + EXTRA_REPEATS


def test_a_third_model_is_not_scored(open_quota):
    for weight in (1, 2, 1, 2):
        open_quota().charge_scoring(Array.from_values([weight]))
    with pytest.raises(RequestRejectedError, match="at most 2 models"):
        open_quota().charge_scoring(Array.from_values([3]))


def test_a_finished_run_neither_trains_nor_scores(tmp_path, tiny_sites):
    local = LocalFederation(tmp_path, tiny_sites)
    local.run_study(tiny_study(training={"rounds": 1}))
    requests = {type(request): request for name, request, _ in local.wire if name == "north"}
    local.approve_study(tiny_study(training={"rounds": 1}))
    for kind in (TrainRequest, EvaluateRequest):
        local.restart_site("north")
        local.sites["north"].handle_request(requests[RegisterRequest].encode(), CONTEXT)
        reply = local.sites["north"].handle_request(requests[kind].encode(), CONTEXT)
        assert decode(reply, Rejection).code is RejectionCode.FINISHED


def test_a_site_stops_answering_one_round_with_other_weights(tmp_path, tiny_sites):
    local, codes = LocalFederation(tmp_path, tiny_sites), []

    def repeat_round(name, request, respond):
        if name != "north" or not isinstance(request, TrainRequest):
            return respond()
        for attempt in range(1, 21):
            weights = Array.from_values(request.weights.to_numpy(None) / attempt)
            body = request.model_copy(update={"attempt": attempt, "weights": weights}).encode()
            reply = decode(local.sites[name].handle_request(body, CONTEXT), Rejection, MaskedUpdate)
            codes.append(getattr(reply, "code", None))
        raise TimeoutError

    with pytest.raises(TimeoutError):
        local.run_study(tiny_study(), repeat_round)
    assert codes == [None] * 6 + [RejectionCode.APPROVAL_EXHAUSTED] * 14
