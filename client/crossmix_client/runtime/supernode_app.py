"""The site as a ClientApp for Flower's own SuperNode, which starts a new process for every message."""

from pathlib import Path

from flwr.app import ConfigRecord, Context

from crossmix_client.privacy.policy import POLICY_FILE, RequestRejectedError
from crossmix_client.runtime.handler import SiteHandler
from crossmix_client.runtime.states import Joined
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.transport.app import build_client_app
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages import Message, decode
from crossmix_common.protocol.messages.setup import (
    IdentityRequest,
    PeerDataDelivery,
    RegisterRequest,
    RejectionCode,
    SetupRequest,
)

SETUP_REQUESTS = (RegisterRequest, SetupRequest, PeerDataDelivery)


class SuperNodeHandler(SiteHandler):
    """Keeps the set-up messages in the node's own state, and goes through them again before each answer."""

    def __init__(self, context: Context) -> None:
        if not {"crossmix-home", "crossmix-data"} <= context.node_config.keys():
            raise CrossmixError(
                "Start the SuperNode with crossmix-home and crossmix-data in its --node-config."
            )
        home, data = (Path(str(context.node_config[f"crossmix-{key}"])) for key in ("home", "data"))
        super().__init__(SiteStateDirectory(home), data)
        self._node_state = context.state.config_records.get("crossmix", ConfigRecord())
        context.state["crossmix"] = self._node_state

    def dispatch_request(self, request: Message, body: bytes) -> Message:
        if not self.policy.stock_supernode:
            raise RequestRejectedError(
                RejectionCode.POLICY,
                "A stock SuperNode runs whatever code the coordinator sends. "
                f"To accept that, set stock_supernode = true in {POLICY_FILE}.",
            )
        if isinstance(request, IdentityRequest):
            return super().dispatch_request(request, body)
        step = (
            SETUP_REQUESTS.index(type(request))
            if isinstance(request, SETUP_REQUESTS)
            else len(SETUP_REQUESTS)
        )
        node_state: dict[str, object] = dict(self._node_state)
        bodies = [earlier for n in range(step) if isinstance(earlier := node_state.get(str(n)), bytes)]
        if (
            bodies
            and isinstance(key := node_state["key"], bytes)
            and isinstance(attempt := node_state["attempt"], int)
        ):
            self.join_run(decode(bodies[0], RegisterRequest), key)
            self.attempt = attempt
            for earlier in bodies[1:]:
                super().dispatch_request(decode(earlier, SetupRequest, PeerDataDelivery), earlier)
        reply = super().dispatch_request(request, body)
        if isinstance(self.state, Joined):
            kept = {
                str(n): earlier for n, earlier in enumerate(bodies + [body] * (step < len(SETUP_REQUESTS)))
            }
            self._node_state.clear()
            self._node_state.update({**kept, "key": self.state.session.exchange_key, "attempt": self.attempt})
        return reply


app = build_client_app(lambda body, context: SuperNodeHandler(context).handle_request(body, context))
