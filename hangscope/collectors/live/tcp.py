"""The kernel's counters for TCP connections, which /proc does not show (sock_diag(7))."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hangscope.collectors.live import sock_diag
from hangscope.collectors.live.sockets import has_tcp6

_INET_DIAG_INFO = 2
_MESSAGE = 72
# In struct tcp_info: tcpi_last_data_sent, _recv; tcpi_bytes_acked, _received.
_TIMES, _BYTES = struct.Struct("=44xI4xI"), struct.Struct("=120xQQ")


class Traffic(NamedTuple):
    bytes: int  # in both directions
    silent_for: float  # seconds since data last went either way
    was_last_received: bool  # the peer has sent something, and nothing has gone back since


def read_traffic() -> dict[int, Traffic]:
    """By socket inode, for this network namespace."""
    traffic = {}
    for family in (socket.AF_INET, *[socket.AF_INET6] * has_tcp6("self")):
        try:
            for message in _dump(family):
                info = sock_diag.attribute(message[_MESSAGE:], _INET_DIAG_INFO)
                if info and len(info) >= _BYTES.size:
                    (inode,) = struct.unpack_from("=I", message, _MESSAGE - 4)
                    since_sent, since_received = _TIMES.unpack_from(info)
                    sent, received = _BYTES.unpack_from(info)  # a FIN counts as one byte
                    traffic[inode] = Traffic(
                        sent + received,
                        min(since_sent, since_received) / 1000,
                        received > 1 and (since_received < since_sent or not sent),
                    )
        except OSError:
            continue
    return traffic


def _dump(family: int) -> Iterator[bytes]:
    wanted, states = 1 << (_INET_DIAG_INFO - 1), sock_diag.ALL_STATES
    return sock_diag.dump(struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, wanted, states))
