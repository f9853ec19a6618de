from crossmix_client.privacy.policy import edit_policy
from crossmix_common.protocol.messages.rounds import TrainRequest
from crossmix_common.protocol.messages.setup import PeerDataDelivery
from support.local import CONTEXT, LocalFederation
from support.tiny import tiny_study, write_scans, write_sites


def draw_first_batch(local, run_name):
    """Return the patients that site north draws in round 0 of a new run."""
    patients = []

    def record_patients(name, request, respond):
        if name == "north" and isinstance(request, TrainRequest):
            patients.append(local.sites[name].state.trainer.gradients.sampler.get_batches(0).patients)
        return respond()

    local.run_study(tiny_study(holdout=0, training={"rounds": 1}), record_patients, run_name=run_name)
    return patients[0]


def test_batches_change_with_any_trainer_s_data_or_payload(tmp_path):
    local = LocalFederation(tmp_path, write_sites(tmp_path / "sites", count=20))
    first = draw_first_batch(local, "first")
    assert draw_first_batch(local, "repeated") == first
    edit_policy(local.homes["west"].path, exchanges=[])
    without_style = draw_first_batch(local, "without-style")
    write_scans(tmp_path / "sites" / "west", "normal", 1, seed=9)  # replaces one scan, so no count changes
    assert first != without_style != draw_first_batch(local, "changed-data")


def test_masks_do_not_cancel_if_one_site_misses_a_payload(tmp_path, tiny_sites):
    local, pending = LocalFederation(tmp_path, tiny_sites), ["west"]

    def drop_payload(name, request, respond):
        if name == "north" and isinstance(request, PeerDataDelivery) and pending:
            ciphertexts = dict(request.ciphertexts)
            del ciphertexts[pending.pop()]
            return local.sites[name].handle_request(
                PeerDataDelivery(ciphertexts=ciphertexts).encode(), CONTEXT
            )
        return respond()

    status = local.run_study(tiny_study(training={"rounds": 1}), drop_payload)
    assert sum("did not cancel" in event.text for event in status.events) == 1
