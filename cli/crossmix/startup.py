"""A shorter start-up for commands that import PyTorch."""

import gc
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from crossmix_common.core.errors import CrossmixError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Item = TypeVar("Item")


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Wrap imports in this. They create objects that live until exit, which the collector scans in vain.

    Those objects are then exempt from collection, including the one at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def prefetch_while_importing(generate: Callable[[], Iterator[Item]]) -> Iterator[Iterator[Item]]:
    """Start `generate` in a child process, so that it runs while the caller imports PyTorch.

    A thread would gain little, since imports hold the GIL. `generate` and its items must be picklable. The
    returned iterator raises what `generate` raises.
    """
    if "torch" in sys.modules:  # nothing is left to overlap, and a fork would copy its threads' locks
        yield generate()
        return
    import multiprocessing

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.Process(target=_send_items, args=(generate, receiver, sender), daemon=True)
    process.start()
    sender.close()
    try:
        yield _receive_items(receiver)
    finally:
        receiver.close()
        process.terminate()
        process.join()


def _send_items(generate: Callable[[], Iterator[Any]], receiver: "Connection", sender: "Connection") -> None:
    receiver.close()  # so that sending fails, and this process exits, if the parent is killed
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwinds, which restores the terminal's cursor
    try:
        for item in generate():
            sender.send(item)
        sender.send(StopIteration())
    except BrokenPipeError:
        pass
    except Exception as error:
        error.add_note(traceback.format_exc())
        sender.send(error)


def _receive_items(receiver: "Connection") -> Iterator[Any]:
    while True:
        try:
            item = receiver.recv()
        except EOFError:
            raise CrossmixError(
                "The process that reads scans has died. Check for a lack of memory."
            ) from None
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        yield item
