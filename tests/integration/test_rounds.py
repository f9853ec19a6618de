import json
import time

import pytest
import torch

from crossmix_client.inference.predict import predict_scans
from crossmix_common.core.errors import CrossmixError, RunStoppedError
from crossmix_common.models.artifact import Model
from crossmix_common.models.registry import build_classifier
from crossmix_common.protocol.messages import decode
from crossmix_common.protocol.messages.rounds import MaskedUpdate, TrainRequest
from crossmix_common.protocol.secure_aggregation import unmask_sum
from crossmix_lab.simulation.runner import simulate
from crossmix_server.state.run_store import RunStore
from support.local import LocalFederation
from support.runs import stop_at_round
from support.tiny import tiny_study, write_scans, write_sites


def at_round(round, site, action):
    """Return an interceptor that calls `action` once, for this round's request to `site`."""
    pending = [action]

    def intercept_request(name, request, response):
        if pending and name == site and isinstance(request, TrainRequest) and request.round == round:
            return pending.pop()(response)
        return response()

    return intercept_request


def test_a_round_of_one_local_step_is_the_pooled_step(tmp_path, tiny_sites):
    study, local, batches = (
        tiny_study(training={"local_steps": 1, "rounds": 3}),
        LocalFederation(tmp_path, tiny_sites),
        {},
    )

    def intercept_request(name, request, response):
        if isinstance(request, TrainRequest) and request.round == 2:
            trainer = local.sites[name].state.trainer
            batches[name] = trainer.gradients.sampler.get_batches(2).steps[0], trainer.site_weight
        return response()

    local.run_study(study, intercept_request)
    last = [
        (request, reply)
        for _, request, reply in local.wire
        if isinstance(request, TrainRequest) and request.round == 2
    ]
    summed = unmask_sum([decode(reply, MaskedUpdate).masked for _, reply in last])

    network = build_classifier(study.network, 2)
    torch.nn.utils.vector_to_parameters(
        torch.from_numpy(last[0][0].weights.to_numpy(None)), network.parameters()
    )
    inputs, target, weight = (
        torch.cat(parts)
        for parts in zip(
            *(
                (e.inputs, e.target, torch.full([len(e.target)], w / len(e.target)))
                for e, w in batches.values()
            ),
            strict=True,
        )
    )
    first, second = map(network, inputs.chunk(2, dim=1))
    labelled = sum(torch.nn.functional.cross_entropy(x, target, reduction="none") for x in (first, second))
    gap = (first - second).diff(dim=1)[:, 0]  # in the log odds of two classes
    loss = weight @ (labelled + study.restyle.consistency * gap**2) / 2
    pooled = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, network.parameters())])
    assert pooled.abs().max() > 1e-3
    torch.testing.assert_close(torch.from_numpy(summed[:-1]).float(), pooled, atol=2e-5, rtol=1e-3)
    assert summed[-1] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(("method", "rank"), [("restyle", 0), ("plain", 0), ("mini", 0), ("restyle", 2)])
def test_one_class_sites_learn_the_disease(tmp_path, tiny_sites, method, rank):
    simulate(
        tiny_sites,
        tmp_path / "run",
        tiny_study(method=method, training={"rounds": 30, "compression_rank": rank, "checkpoint_rounds": 10}),
    )
    for label in ("covid", "normal"):
        write_scans(tmp_path / "test", label, 10, seed=9)
    rows = predict_scans(Model.load(tmp_path / "run" / "model"), [tmp_path / "test"]).scored
    assert sum(f"/{row.prediction}/" in row.scan for row in rows) >= 19
    assert not list((tmp_path / "run").glob("sites/*/cache"))


@pytest.mark.parametrize("rank", [0, 2])
def test_disturbed_runs_end_with_the_undisturbed_model(tmp_path, tiny_sites, rank):
    study, local = tiny_study(training={"compression_rank": rank}), LocalFederation(tmp_path, tiny_sites)
    local.run_study(study)

    def restart_site(response):
        local.restart_site("south")
        return response()

    record = local.run_study(study, at_round(3, "south", restart_site), run_name="restarted")
    assert local.read_weights("restarted") == local.read_weights()
    assert [(event.site, event.round) for event in record.events if "restarted" in event.text] == [
        ("south", 3)
    ]

    def stop(response):
        RunStore(tmp_path / "stopped").request_stop()
        return response()

    with pytest.raises(RunStoppedError):
        local.run_study(study, at_round(5, "north", stop), run_name="stopped")
    assert RunStore(tmp_path / "stopped").read_status().state == "stopped"
    assert not (tmp_path / "stopped" / "model").exists()
    newest = max((tmp_path / "stopped" / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-4] + b"torn")
    local.wire.clear()
    record = local.run_study(study, run_name="stopped")
    assert min(request.round for _, request, _ in local.wire if isinstance(request, TrainRequest)) in (2, 4)
    assert local.read_weights("stopped") == local.read_weights()
    assert [(span.first, span.last) for span in record.attendance] == [(1, 6)]


def test_resuming_refuses_a_changed_study_and_records_changed_data(tmp_path):
    sites = write_sites(tmp_path / "sites", count=6)
    local = LocalFederation(tmp_path, sites)
    with pytest.raises(RunStoppedError):
        local.run_study(tiny_study(), stop_at_round(RunStore(tmp_path / "run"), 2))
    with pytest.raises(CrossmixError, match="seed was 0 and is now 1"):
        local.run_study(tiny_study(seed=1))
    write_scans(sites / "west", "normal", 1, seed=7, prefix="new")
    record = local.run_study(tiny_study(absence_timeout_s=9))
    assert [event.site for event in record.events if "changed its scans" in event.text] == ["west"]


def test_training_continues_without_a_site_and_takes_it_back(tmp_path):
    sites = {"north": "covid", "east": "covid", "south": "normal", "west": "normal"}
    local, away = LocalFederation(tmp_path, write_sites(tmp_path / "sites", sites, 6)), []

    def intercept_request(name, request, response):
        if isinstance(request, TrainRequest) and request.round == 2 and name == "west" and not away:
            away.append(name)
            return b"garbage"
        if isinstance(request, TrainRequest) and request.round == 3 and name == "east":
            time.sleep(2.5)  # slow is not dead, and west's wait runs out meanwhile
        return response()

    record = local.run_study(tiny_study(absence_timeout_s=0, training={"rounds": 12}), intercept_request)
    assert [span.sites for span in record.attendance] == [
        sorted(sites),
        ["east", "north", "south"],
        sorted(sites),
    ]
    assert any(event.site == "west" and "malformed" in event.text for event in record.events)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda update: {"masked": update.masked[:-4]}, "misshapen"),
        (lambda update: {"attempt": update.attempt - 1}, "replayed"),
        (
            lambda update: {"telemetry": update.telemetry.model_copy(update={"compute_s": float("nan")})},
            "malformed",
        ),
        (lambda update: {"masked": bytes(len(update.masked))}, "did not cancel"),
    ],
)
def test_an_invalid_update_never_reaches_the_model(tmp_path, tiny_sites, change, named):
    study, local, notes = tiny_study(training={"rounds": 3}), LocalFederation(tmp_path, tiny_sites), set()
    local.run_study(study)

    def corrupt_update(response):
        update = decode(response(), MaskedUpdate)
        return update.model_copy(update=change(update)).encode()

    record = local.run_study(
        study, at_round(1, "north", corrupt_update), lambda record: notes.add(record.note), "spoilt"
    )
    assert local.read_weights("spoilt") == local.read_weights()
    (event,) = (event for event in record.events if named in event.text)
    if named != "did not cancel":
        assert event.site == "north"
        assert any(note.startswith("No site with covid is present: north") for note in notes)


def test_divergence_ends_the_run_as_a_failure(tmp_path, tiny_sites):
    local = LocalFederation(tmp_path, tiny_sites)

    def blow_up(response):
        local.sites["west"].state.trainer.site_weight = 1e9
        return response()

    with pytest.raises(CrossmixError, match="west computed an update that is not finite or too large"):
        local.run_study(tiny_study(), at_round(3, "west", blow_up))
    assert json.loads((tmp_path / "run" / "status.json").read_text())["state"] == "failed"
    assert not (tmp_path / "run" / "model").exists()
