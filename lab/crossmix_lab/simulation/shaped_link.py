"""A TCP relay on loopback that emulates one site's wide-area link."""

import asyncio
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

BUFFER_BYTES = 64 << 10
"""Of the relay's sockets. Loopback's default of several MiB would hide backpressure from the sender."""
SEGMENT_S = 0.005
MAX_QUEUE_S = 0.05


@dataclass
class _Direction:
    idle_at: float = 0
    """The event loop's time at which all queued bytes will have been transmitted."""
    byte_count: int = 0


class ShapedLink:
    """Within a `with` block, forwards `port` to `target_port`. All connections share the bandwidth.

    Args:
        target_port: On 127.0.0.1.
        megabits_per_s: The bandwidth in each direction.
        round_trip_s: The latency, in addition to transmission and queueing.
    """

    def __init__(self, target_port: int, megabits_per_s: float, round_trip_s: float) -> None:
        self._target_port, self._delay_s = target_port, round_trip_s / 2
        self._bytes_per_s = megabits_per_s * 1e6 / 8
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
        self.port: int = self._listener.getsockname()[1]
        self.upload, self.download = _Direction(), _Direction()
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._writers: set[asyncio.StreamWriter] = set()
        self._thread = threading.Thread(target=self._run_loop, name="shaped-link", daemon=True)

    def __enter__(self) -> "ShapedLink":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    @property
    def cpu_s(self) -> float:
        """The CPU time of the relay's thread, which benchmarks subtract from their process's."""
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident or 0))

    def reset_connections(self) -> None:
        """Abort the open connections. New ones are still accepted."""
        for writer in list(self._writers):
            self._loop.call_soon_threadsafe(writer.transport.abort)

    def _run_loop(self) -> None:
        async def serve_relay() -> None:
            server = await asyncio.start_server(self._relay_connection, sock=self._listener)
            await self._stopping.wait()
            server.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve_relay())

    async def _relay_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers = {writer}
        with suppress(OSError, asyncio.CancelledError):
            target_reader, target_writer = await asyncio.open_connection("127.0.0.1", self._target_port)
            writers.add(target_writer)
            self._writers |= writers
            await asyncio.gather(
                self._forward_bytes(reader, target_writer, self.upload),
                self._forward_bytes(target_reader, writer, self.download),
            )
        self._writers -= writers
        for connection in writers:
            connection.close()

    async def _forward_bytes(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: _Direction
    ) -> None:
        def deliver_segment(segment: bytes) -> None:
            if not writer.is_closing():
                writer.write(segment)

        loop = self._loop
        with suppress(OSError):
            while segment := await reader.read(max(int(self._bytes_per_s * SEGMENT_S), 1)):
                direction.byte_count += len(segment)
                direction.idle_at = max(direction.idle_at, loop.time()) + len(segment) / self._bytes_per_s
                loop.call_at(direction.idle_at + self._delay_s, deliver_segment, segment)
                await asyncio.sleep(direction.idle_at - loop.time() - MAX_QUEUE_S)
        await asyncio.sleep(max(direction.idle_at - loop.time(), 0) + self._delay_s + SEGMENT_S)
        writer.close()
