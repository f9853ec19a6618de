"""Helpers for tests of the run lifecycle."""

from unittest import mock

from crossmix_common.protocol.messages.rounds import TrainRequest

RESULT_FILES = ("report.json", "report.html", "model/model.json", "model/weights.safetensors")


def read_results(directory):
    return {name: (directory / name).read_bytes() for name in RESULT_FILES}


def stop_at_round(store, round_index):
    """Return an interceptor that requests a stop when the round is sent."""

    def intercept_request(site, request, call_site):
        if isinstance(request, TrainRequest) and request.round == round_index:
            store.request_stop()
        return call_site()

    return intercept_request


def run_federation(federation, study, *, online, **options):
    """Resume an approved run of a `LocalFederation` in which only the `online` sites connect."""
    homes = {name: federation.homes[name] for name in online}
    with mock.patch.multiple(federation, homes=homes, approve_study=lambda study: None):
        return federation.run_study(study, **options)
