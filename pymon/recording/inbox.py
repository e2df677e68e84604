"""Defines the sockets on which a job's processes reach their node's sampler, or its agent."""

import binascii
import os
import socket
import struct

# A message holds whole lines of a journal.
LARGEST_MESSAGE = 32 << 10


def new_socket() -> socket.socket:
    """Return a socket that never blocks, and that sends a message whole or not at all."""
    new = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    new.setblocking(False)
    return new


def address(recording: str, node: str) -> bytes:
    """Make the address, from a Slurm job's raw id or the directory of a `pymon run`."""
    checksum = binascii.crc32(os.fsencode(f"{node}\0{recording}"))
    return b"\0pymon-1.%s.%08x" % (os.fsencode(os.path.basename(recording))[:80], checksum)


def agent_address(slurm_id: str, node: str, key: str = "") -> bytes:
    """Make the address of the job's agent. With a key, it is that of one command's."""
    return address(f"agent-{slurm_id}", f"{node}\0{key}")


def is_own_user(connection: socket.socket) -> bool:
    """Check the other end, since any user of the node can listen on an address or connect to it."""
    credentials = struct.Struct("iII")
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    _, uid, _ = credentials.unpack(answer)
    return bool(uid == os.geteuid())
