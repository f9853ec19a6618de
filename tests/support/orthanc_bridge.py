"""Run Orthanc in a network namespace, reached only through inherited loopback sockets.

    unshare --map-root-user --net python orthanc_bridge.py HTTP_FD DICOM_FD ORTHANC CONFIG

Debian's Orthanc cannot be told which address to listen on, and would take them all.
"""

import asyncio
import fcntl
import functools
import socket
import struct
import subprocess
import sys
from contextlib import closing, suppress

SET_FLAGS, UP = 0x8914, 1
ORTHANC_PORTS = (8042, 4242)


async def copy_stream(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def forward_connection(port, outer_reader, outer_writer):
    with closing(outer_writer), suppress(OSError):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy_stream(outer_reader, inner_writer), copy_stream(inner_reader, outer_writer))


async def serve_connections(descriptors):
    servers = [
        await asyncio.start_server(
            functools.partial(forward_connection, port), sock=socket.socket(fileno=int(descriptor))
        )
        for port, descriptor in zip(ORTHANC_PORTS, descriptors, strict=True)
    ]
    await asyncio.gather(*(server.serve_forever() for server in servers))


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    with subprocess.Popen(sys.argv[3:]):
        asyncio.run(serve_connections(sys.argv[1:3]))
