"""The site as a Flower ClientApp that maps request bytes to response bytes."""

import logging
from collections.abc import Callable

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from crossmix_common.transport.envelope import unwrap_body, wrap_body

log = logging.getLogger(__name__)

SIMULATED_KEY = "crossmix-simulated"
"""A key of the node's own config, which no coordinator can set. With it, exceptions reach the caller."""


def build_client_app(handle_request: Callable[[bytes, Context], bytes]) -> ClientApp:
    """Return an app that replies with `handle_request(body, context)`, or with a fixed error text."""
    app = ClientApp()

    @app.train()
    def handle_message(message: Message, context: Context) -> Message:
        try:
            if (body := unwrap_body(message)) is None:
                raise ValueError("The coordinator's message is not in a crossmix envelope.")
            return Message(wrap_body(handle_request(body, context)), reply_to=message)
        except Exception:
            if context.node_config.get(SIMULATED_KEY):
                raise
            # Flower would send the exception's text, which can hold a path or a patient's name.
            log.exception("Could not handle the coordinator's request.")
            return build_error_reply(message)

    return app


def build_error_reply(message: Message) -> Message:
    """Return an error reply that reveals nothing about the cause."""
    return Message(
        Error(code=0, reason="The site could not handle the request. See its log."), reply_to=message
    )
