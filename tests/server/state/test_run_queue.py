import subprocess
import sys

from crossmix_server.state.run_queue import RunQueue

HOLD_ENTRY = """
import pathlib, sys
from crossmix_server.state.run_queue import RunQueue
with RunQueue(pathlib.Path(sys.argv[1])).enqueue_run():
    print(flush=True)
    input()
"""


def test_runs_take_turns_and_a_killed_process_leaves_the_queue(tmp_path):
    queue = RunQueue(tmp_path)
    command = [sys.executable, "-c", HOLD_ENTRY, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first_run:
        first_run.stdout.readline()
        with queue.enqueue_run() as second, queue.enqueue_run() as third:
            assert (queue.count_runs_ahead(second), queue.count_runs_ahead(third)) == (1, 2)
            first_run.kill()
            first_run.wait()
            assert (queue.count_runs_ahead(second), queue.count_runs_ahead(third)) == (0, 1)
    with queue.enqueue_run() as fourth:
        assert queue.count_runs_ahead(fourth) == 0
