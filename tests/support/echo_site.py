"""A site process that echoes bodies. b"sleep N" takes N seconds, and b"fail" raises."""

import logging
import sys
import time
from pathlib import Path

from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.transport.agent import run_agent
from crossmix_client.transport.app import build_client_app

home = SiteStateDirectory(Path(sys.argv[1]))


def handle_request(body, context):
    if body == b"name":
        return home.name.encode()
    if body == b"fail":
        raise ValueError("patient Marker")
    if body.startswith(b"sleep"):
        (home.path / "sleeping").touch()
        time.sleep(float(body.split()[1]))
    return body


logging.basicConfig(level=logging.INFO)
run_agent(build_client_app(handle_request), home, on_contact=(home.path / "contact").touch)
