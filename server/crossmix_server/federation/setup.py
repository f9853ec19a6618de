"""Setting up a stage: sending the sites one another's manifests, and relaying their encrypted payloads."""

from collections.abc import Iterable

from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages.setup import Ack, PeerDataDelivery, PeerDataUpload, SetupRequest
from crossmix_server.federation.participants import ParticipantRegistry
from crossmix_server.state.recorder import StatusRecorder


def set_up_sites(
    registry: ParticipantRegistry, recorder: StatusRecorder, request: SetupRequest, sites: Iterable[str]
) -> dict[str, PeerDataUpload]:
    """Send `request` to `sites`, and return their uploads by name. They can then score."""
    uploads = registry.send_and_receive(dict.fromkeys(sites, request), PeerDataUpload)
    for site, upload in uploads.items():
        recorder.record_disclosures(site, upload.contents)
    return uploads


def relay_peer_data(
    registry: ParticipantRegistry, uploads: dict[str, PeerDataUpload], study: StudyConfig
) -> None:
    """Forward the ciphertexts in `uploads` to their receivers. The sites can then train."""
    shared_kinds = {disclosure.kind for upload in uploads.values() for disclosure in upload.contents}
    if "partners" in study.exchanges and "partners" not in shared_kinds:
        raise CrossmixError(
            f"Method {study.method} needs partners, and no site shares any. A site needs "
            f"partners.group={study.partners.group} patients of a class, and a policy that lists partners "
            "among its exchanges and allows the study's group size and shape."
        )
    deliveries = {
        receiver: PeerDataDelivery(
            ciphertexts={
                sender: upload.ciphertexts[receiver]
                for sender, upload in uploads.items()
                if receiver in upload.ciphertexts
            }
        )
        for receiver in uploads
    }
    registry.send_and_receive(deliveries, Ack)
