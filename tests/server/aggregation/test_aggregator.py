"""Compressed rounds between real sites and the coordinator, in one process."""

import pytest

from crossmix_client.inference.predict import predict_scans
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.artifact import Model
from crossmix_common.protocol.messages.rounds import StateChunk, TrainRequest
from crossmix_lab.simulation.runner import simulate
from crossmix_server.aggregation import aggregator
from support.local import LocalFederation
from support.tiny import tiny_study, write_scans

CHUNK_VALUES = 7000


@pytest.mark.parametrize("version", [1, 2])
def test_a_restarted_site_receives_the_state_in_chunks_and_the_model_is_unchanged(
    tmp_path, tiny_sites, monkeypatch, version
):
    """At rank 1, the filters with 24 rows keep their momentum as factors, and the history wraps around."""
    monkeypatch.setattr(aggregator, "STATE_CHUNK_VALUES", CHUNK_VALUES)
    training = {"compression_rank": 1, "compression_version": version, "rounds": 14, "local_steps": 1}
    study = tiny_study(network={"widths": [8, 24]}, training=training | {"optimiser": "muon"})
    local, pending_restarts = LocalFederation(tmp_path, tiny_sites), ["south"]
    local.run_study(study)
    local.wire.clear()

    def restart_site(name, request, call_site):
        if isinstance(request, TrainRequest) and request.round == 13 and name in pending_restarts:
            local.restart_site(pending_restarts.pop())
        return call_site()

    local.run_study(study, restart_site, run_name="restarted")
    assert not pending_restarts
    assert local.read_weights("restarted") == local.read_weights()
    requests = [request for name, request, _ in local.wire if name == "south"]
    chunks = [request for request in requests if isinstance(request, StateChunk)]
    assert [chunk.offset for chunk in chunks].count(0) == 2
    assert max(chunk.values.shape[0] for chunk in chunks) == CHUNK_VALUES
    assert not any(request.weights for request in requests if isinstance(request, TrainRequest))


def test_a_network_that_cannot_be_delivered_is_rejected_before_training(tmp_path, tiny_sites, monkeypatch):
    monkeypatch.setattr(aggregator, "MAX_WEIGHT_COUNT", 1000)
    local = LocalFederation(tmp_path, tiny_sites)
    with pytest.raises(CrossmixError, match="at most 1,000 can be delivered"):
        local.run_study(tiny_study(training={"compression_rank": 1}))
    assert not any(isinstance(request, TrainRequest) for _, request, _ in local.wire)


def test_one_class_sites_learn_with_factored_momentum_and_16_bit_words(tmp_path, tiny_sites):
    training = {
        "compression_rank": 2,
        "rounds": 30,
        "local_steps": 1,
        "checkpoint_rounds": 10,
        "optimiser": "muon",
    }
    simulate(tiny_sites, tmp_path / "run", tiny_study(network={"widths": [8, 40]}, training=training))
    for label in ("covid", "normal"):
        write_scans(tmp_path / "test", label, 10, seed=9)
    rows = predict_scans(Model.load(tmp_path / "run"), [tmp_path / "test"]).scored
    assert sum(f"/{row.prediction}/" in row.scan for row in rows) >= 19
