"""Running a study on the coordinator's SuperLink, after the runs that were started before it."""

from crossmix_server.runtime.controller import RunController
from crossmix_server.state import run_index
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.state.run_queue import RunQueue
from crossmix_server.transport.app_runner import run_server_app


def run_in_turn(controller: RunController, home: CoordinatorStateDirectory) -> None:
    """Queue the run, wait for the runs ahead of it, and run it to its end."""
    home.create_runtime_directory()
    queue = RunQueue(home.runtime / "queue")
    with queue.enqueue_run() as entry:
        run_index.register_run(home.path, controller.store.path)
        controller.wait_in_queue(lambda: queue.count_runs_ahead(entry))
        run_index.write_last_run(home.path, controller.store.path)
        run_server_app(controller.app, home)
