import threading

import pytest
from flwr.serverapp import ServerApp

from crossmix_client.transport.app import build_client_app
from crossmix_lab.simulation.grid import LocalGrid
from crossmix_server.transport.dispatcher import Dispatcher


def run_grid(handlers, main, workers=1):
    app = ServerApp()
    app.main()(lambda grid, context: main(Dispatcher(grid)))
    LocalGrid([build_client_app(handler) for handler in handlers], workers=workers).run_app(app)


def test_sites_handle_requests_concurrently():
    both = threading.Barrier(2, timeout=10)
    replies = {}

    def handle_request(body, context):
        both.wait()
        return body + bytes([context.node_id])

    def main(dispatcher):
        dispatcher.send(dict.fromkeys(dispatcher.get_online_nodes(), b"x"))
        while len(replies) < 2:
            replies.update(dispatcher.receive(10))

    run_grid([handle_request, handle_request], main, workers=2)
    assert replies == {2: b"x\2", 3: b"x\3"}


def test_a_new_request_supersedes_the_pending_one():
    release, seen = threading.Event(), []

    def handle_request(body, context):
        release.wait(10)
        seen.append(body)
        return body

    def main(dispatcher):
        dispatcher.send({2: b"old"})
        assert dispatcher.receive(0.01) == {}
        dispatcher.send({2: b"new"})
        release.set()
        assert dispatcher.receive(10) == {2: b"new"}
        assert dispatcher.receive(0.01) == {}

    run_grid([handle_request], main, workers=2)
    assert seen == [b"old", b"new"]


def test_a_simulated_site_s_exception_reaches_the_caller():
    def main(dispatcher):
        dispatcher.send({2: b""})
        dispatcher.receive(10)

    with pytest.raises(ZeroDivisionError):
        run_grid([lambda body, context: 1 / 0], main)
