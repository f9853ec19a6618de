"""The coordinator as a ServerApp for `flwr run`, on a Flower federation that already exists."""

import logging
import secrets
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from crossmix_common.config.study import MAX_CLASSES, StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.registry import build_classifier
from crossmix_common.optim.powersgd import select_rank
from crossmix_common.protocol.messages import InvalidMessageError, decode
from crossmix_common.protocol.messages.setup import IdentityRequest, IdentityResponse
from crossmix_server.federation.participants import NONCE_BYTES, verify_identity
from crossmix_server.runtime.controller import RunController
from crossmix_server.runtime.site_selection import select_participants
from crossmix_server.state.run_store import RunStore
from crossmix_server.transport.dispatcher import Dispatcher

IDENTITY_TIMEOUT_S = 600

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("crossmix_server").setLevel(logging.INFO)
    config, output_directory = (Path(str(context.run_config.get(key, ""))) for key in ("study", "out"))
    if not (config.is_absolute() and output_directory.is_absolute()):
        raise CrossmixError(
            "Give `study` and `out` in --run-config, as absolute paths on the SuperLink's machine."
        )
    study, store, dispatcher = StudyConfig.from_preset(config), RunStore(output_directory), Dispatcher(grid)
    if not study.sites:
        raise CrossmixError(f'List the sites\' names in {config}, as in sites = ["north", "south", "west"].')
    if study.sweep:
        raise CrossmixError(f"`flwr run` starts a single run. Remove [sweep] from {config}.")
    if study.training.compression_rank:
        raise CrossmixError(
            "A stock SuperNode keeps no model between rounds. Set compression_rank = 0 under [training]."
        )
    study = _disable_default_compression(study)
    with store.lock_for_study(study) as study:
        pinned = store.read_participation({})
        participants = (
            pinned.keys
            if pinned and pinned.keys
            else select_participants(
                study, _collect_site_keys(dispatcher, {*study.sites, *study.non_training_sites})
            )
        )
        print(f"Sites approve this study by its fingerprint: {study.compute_fingerprint(participants)}")
        RunController(study, participants, store).run_training(dispatcher)


def _disable_default_compression(study: StudyConfig) -> StudyConfig:
    shapes = [parameter.shape for parameter in build_classifier(study.network, MAX_CLASSES).parameters()]
    if not select_rank(study.training, shapes):
        return study
    return study.model_copy(update={"training": study.training.model_copy(update={"compression_rank": 0})})


def _collect_site_keys(dispatcher: Dispatcher, sites: Collection[str]) -> dict[str, bytes]:
    """Ask the nodes for the public keys of `sites`. The sites authenticate them by approving the study."""
    identity_request = IdentityRequest(nonce=secrets.token_bytes(NONCE_BYTES))
    deadline = time.monotonic() + IDENTITY_TIMEOUT_S
    keys: dict[str, bytes] = {}
    queried_nodes: set[int] = set()
    while not keys.keys() >= set(sites) and time.monotonic() < deadline:
        new_nodes = dispatcher.get_online_nodes() - queried_nodes
        dispatcher.send(dict.fromkeys(new_nodes, identity_request.encode()))
        queried_nodes |= new_nodes
        for node, body in dispatcher.receive(1).items():
            queried_nodes.discard(node)
            with suppress(InvalidMessageError):
                if verify_identity(identity := decode(body or b"", IdentityResponse), identity_request.nonce):
                    keys[identity.site] = identity.key
                    queried_nodes.add(node)
    return keys
