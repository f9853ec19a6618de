"""What crossmix assumes of Flower's internals. After a Flower upgrade, these tests say what has changed."""

import ast
import importlib
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

import pytest
from fastapi import HTTPException, Request
from flwr.app import Message, Metadata, RecordDict

from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.core import keys
from crossmix_common.transport.flower_compat import FLOWER_VERSION

ROOT = Path(__file__).parents[3]
PUBLIC_MODULES = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}


def import_compat(module):
    """Import in the test, so that a moved name fails that test and the version test still runs."""
    return importlib.import_module(f"crossmix_common.transport.flower_compat.{module}")


def test_the_installed_flower_is_the_supported_version():
    assert version("flwr") == FLOWER_VERSION, (
        f"flwr=={version('flwr')} is installed, and flower_compat was written for {FLOWER_VERSION}. "
        "Port flower_compat, then update FLOWER_VERSION and the pins."
    )
    assert f"flwr=={FLOWER_VERSION}" in (ROOT / "pyproject.toml").read_text()


def test_only_flower_compat_imports_flower_s_internals():
    """import-linter cannot express this, because it treats an external package as one module."""
    paths = [path for path in ROOT.glob("*/crossmix*/**/*.py") if "flower_compat" not in path.parts]
    imports = {
        (str(path.relative_to(ROOT)), module)
        for path in paths
        if "flwr" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for module in ([node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names])
        if module and module.split(".")[0] == "flwr"
    }
    assert imports
    assert not {(path, module) for path, module in imports if module not in PUBLIC_MODULES}


def test_a_site_does_not_load_the_superlink():
    code = "import sys, crossmix_client.transport.agent; assert 'flwr.superlink.main' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_chunk_is_its_data_after_a_header():
    messages = import_compat("messages")
    _, content = messages.encode_chunk(memoryview(b"\0data\0"))
    assert messages.decode_chunk(content) == b"\0data\0"


def test_a_message_id_can_be_assigned():
    message = Message(metadata=Metadata(1, "", 1, 2, "", "", 1.0, 1.0, "train"), content=RecordDict())
    import_compat("messages").set_message_id(message, "assigned")
    assert message.metadata.message_id == "assigned"


def test_the_state_admits_authenticates_times_out_and_readmits_a_node(tmp_path):
    superlink, fleet = import_compat("superlink"), import_compat("fleet")
    app, state = superlink.create_superlink()
    identity = SiteStateDirectory.create_or_open(tmp_path, "north").identity
    public_key = keys.encode_public_key(identity)
    activation = fleet.fleet_pb2.ActivateNodeRequest(
        public_key=public_key, heartbeat_interval=fleet.HEARTBEAT_MIN_INTERVAL
    )

    def authenticate_request(clock_skew_s):
        signed_at = datetime.now(UTC) + timedelta(seconds=clock_skew_s)
        headers = fleet.build_auth_headers(identity, public_key, signed_at)
        request = Request({"type": "http", "headers": [(k.encode(), v.encode()) for k, v in headers.items()]})
        request.state.protobuf_request = activation
        superlink.authenticate_node(request)

    authenticate_request(-200)
    for clock_skew_s in (60, -400):
        with pytest.raises(HTTPException, match="401"):
            authenticate_request(clock_skew_s)

    for _ in range(2):
        superlink.synchronize_nodes(state, {public_key})
        node_id = superlink.fleet_handlers.activate_node(activation, state).node_id
        superlink.deactivate_silent_nodes(state, heartbeat_timeout_s=9)
        assert [node.node_id for node in state.get_node_info(statuses=["online"])] == [node_id]
        assert not superlink.has_undelivered_message(state, node_id)
        superlink.deactivate_silent_nodes(state, heartbeat_timeout_s=-1)
        assert not state.get_node_info(statuses=["online"])
        superlink.synchronize_nodes(state, set())
        assert state.get_node_id_by_public_key(public_key) is None
    assert app.state.enable_supernode_auth
    assert not superlink.has_all_replies(state, {"unknown"})
    assert not superlink.is_chunk_pending(state, "unknown")


def test_flower_serves_every_route_that_long_polling_intercepts():
    paths = importlib.import_module("crossmix_server.transport.long_poll").PATHS
    assert {("POST", path) for path in paths} <= import_compat("superlink").PROTOBUF_REQUEST_TYPES.keys()
