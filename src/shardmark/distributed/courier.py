"""Carries bytes straight from rank to rank, in threads, so that they pass neither the store nor the training group.

Each rank listens on a free port, and a connection must begin with that rank's secret. The threads neither parse what
they carry nor use the store, whose client the training loop may be blocking.
"""

import os
import queue
import secrets
import socket
import struct
import threading
from contextlib import suppress
from typing import NamedTuple

import msgspec

from shardmark.errors import summary

GREETING_SECONDS = 5.0
"""How long a new connection may stay silent."""
_CONNECT_SECONDS = 60
_MOST_CONNECTIONS = 32  # that a rank keeps open to others
_MOST_STRANGERS = 64  # connections that have not yet given the secret
_HEADER = struct.Struct("<IQQ")  # the sender, the position and the length of a message
_PART_BYTES = 1 << 20


class Address(msgspec.Struct, frozen=True, array_like=True):
    host: str
    port: int
    secret: bytes


class _Parcel(NamedTuple):
    receiver: int
    address: Address
    data: bytes


class Courier:
    def __init__(self, rank: int, host: str) -> None:
        self.failures: dict[int, str] = {}  # of sending, by receiver
        self._rank = rank
        self._pid = os.getpid()
        self._arrived: dict[tuple[int, int], bytes] = {}
        self._has_arrived = threading.Condition()
        self._outbox: queue.SimpleQueue[_Parcel | None] = queue.SimpleQueue()
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: set[socket.socket] = set()
        self._room_for_strangers = threading.Semaphore(_MOST_STRANGERS)
        self._sender: threading.Thread | None = None

        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        threading.Thread(target=self._accept, name="shardmark-courier", daemon=True).start()

    def send(self, receiver: int, address: Address, position: int, message: bytes) -> None:
        """Returns at once."""
        if self._sender is None:
            self._sender = threading.Thread(target=self._send_all, name="shardmark-courier", daemon=True)
            self._sender.start()
        self._outbox.put(_Parcel(receiver, address, _HEADER.pack(self._rank, position, len(message)) + message))

    def has(self, sender: int, position: int, within: float) -> bool:
        with self._has_arrived:
            return self._has_arrived.wait_for(lambda: (sender, position) in self._arrived, within)

    def take(self, sender: int, position: int) -> bytes:
        return self._arrived.pop((sender, position))

    def close(self, seconds: float) -> None:
        """What is on its way out gets so long to leave."""
        if os.getpid() != self._pid:  # a fork has inherited it
            return
        if self._sender:
            self._outbox.put(None)
            self._sender.join(seconds)
        for each in [self._listener, *self._incoming.copy()]:
            _hang_up(each, socket.SHUT_RDWR)  # which wakes its thread

    def _send_all(self) -> None:
        while parcel := self._outbox.get():
            try:
                self._connect(parcel.receiver, parcel.address).sendall(parcel.data)
            except OSError as error:
                self.failures[parcel.receiver] = summary(error)
        for link in self._outgoing.values():
            _hang_up(link, socket.SHUT_WR)

    def _connect(self, receiver: int, address: Address) -> socket.socket:
        if receiver not in self._outgoing:
            if len(self._outgoing) >= _MOST_CONNECTIONS:
                _hang_up(self._outgoing.pop(next(iter(self._outgoing))), socket.SHUT_WR)
            link = socket.create_connection((address.host, address.port), _CONNECT_SECONDS)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(True)
            self._outgoing[receiver] = link
            link.sendall(address.secret)
        return self._outgoing[receiver]

    def _accept(self) -> None:
        with suppress(OSError):
            while self._room_for_strangers.acquire():
                link, _ = self._listener.accept()
                self._incoming.add(link)
                threading.Thread(target=self._receive, args=(link,), name="shardmark-courier", daemon=True).start()

    def _receive(self, link: socket.socket) -> None:
        with suppress(OSError, EOFError):
            try:
                link.settimeout(GREETING_SECONDS)
                greeting = _read(link, len(self.address.secret))
            finally:
                self._room_for_strangers.release()
            link.settimeout(None)  # a rank sends nothing for as long as its training pauses
            while secrets.compare_digest(greeting, self.address.secret):
                sender, position, length = _HEADER.unpack(_read(link, _HEADER.size))
                message = _read(link, length)
                with self._has_arrived:
                    self._arrived[sender, position] = message
                    self._has_arrived.notify_all()
        self._incoming.discard(link)
        _hang_up(link, socket.SHUT_RDWR)


def _read(link: socket.socket, length: int) -> bytes:
    """It takes up memory for the bytes that come, and not for those that are announced."""
    parts = []
    while length:
        if not (part := link.recv(min(length, _PART_BYTES))):
            raise EOFError
        parts.append(part)
        length -= len(part)
    return b"".join(parts)


def _hang_up(link: socket.socket, how: int) -> None:
    """A forked worker may hold a copy, so closing alone would not end it."""
    with suppress(OSError):
        link.shutdown(how)
    link.close()
