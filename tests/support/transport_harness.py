"""Real sites and coordinators on loopback."""

import sys
import time
from contextlib import ExitStack
from pathlib import Path

from flwr.serverapp import ServerApp

from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.transport.diagnostics import diagnose_connection
from crossmix_lab.simulation.loopback import find_free_port
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.transport.app_runner import run_server_app
from crossmix_server.transport.child_process import ChildProcess
from crossmix_server.transport.dispatcher import Dispatcher


def wait_until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within timeout_s={timeout_s}"
        time.sleep(0.05)
    return result


def find_failed_check(site):
    """Return the name of the first connection check that fails, or None."""
    return next((check.name for check in diagnose_connection(site) if not check.ok), None)


def collect_replies(dispatcher, nodes):
    replies = {}
    wait_until(lambda: replies.update(dispatcher.receive(1)) or replies.keys() >= set(nodes))
    return replies


def send_and_receive(dispatcher, bodies):
    dispatcher.send(bodies)
    return collect_replies(dispatcher, bodies)


def wait_for_nodes(dispatcher, *names):
    """Wait until the named sites are online, and return their node ids."""

    def is_complete():
        nodes = {
            name: node
            for node, name in send_and_receive(
                dispatcher, dict.fromkeys(dispatcher.get_online_nodes(), b"name")
            ).items()
        }
        return all(name.encode() in nodes for name in names) and [nodes[name.encode()] for name in names]

    return wait_until(is_complete)


class TransportHarness(ExitStack):
    def __init__(self, directory, host="127.0.0.1"):
        super().__init__()
        self.directory = directory
        # The path is longer than a Unix socket's limit.
        self.home = CoordinatorStateDirectory.create_or_update(
            directory / f"the coordinator's {'deep ' * 20}home", host, find_free_port()
        )

    def create_site(self, name, *, admitted=True, port=None):
        """`port` replaces the coordinator's, so that the site connects through a relay."""
        site = SiteStateDirectory(self.directory / name)
        invitation = self.home.create_invitation(name)
        request = site.join_coordinator(invitation.model_copy(update={"port": port or invitation.port}))
        if admitted:
            self.home.admit_site(request)
        return site

    def start_process(self, *command, output=None):
        child = ChildProcess([str(word) for word in command], output=output)
        self.callback(child.kill_group)
        return child

    def start_site(self, site, *environment, output=None):
        return self.start_process(
            "env",
            *environment,
            sys.executable,
            Path(__file__).with_name("echo_site.py"),
            site.path,
            output=output,
        )

    def run_app(self, main):
        """As a decorator, this runs the function at once, as the ServerApp."""
        app = ServerApp()
        app.main()(lambda grid, context: main(Dispatcher(grid)))
        run_server_app(app, self.home)
