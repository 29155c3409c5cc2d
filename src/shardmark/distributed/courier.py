"""Carries samples straight from rank to rank, in threads, so that they pass neither the store nor the training group.

Each rank listens on a free port, and leaves its address and a secret in the store. Only a connection that proves
that it knows the secret is read from.
"""

import ipaddress
import json
import os
import pickle
import queue
import secrets
import socket
import threading
from collections.abc import Hashable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from shardmark.compat import store_of
from shardmark.distributed.keys import KeySpace
from shardmark.distributed.ranks import DataRank
from shardmark.distributed.waiting import polls
from shardmark.distributed.wire import dumps
from shardmark.errors import summary

_MAX_CONNECTIONS = 32  # that a rank keeps open to others


class Courier:
    def __init__(self, keys: KeySpace, rank: DataRank) -> None:
        self.failure = ""  # of sending or unpacking, which the next call of the loop must raise
        self._keys = keys
        self._pid = os.getpid()
        self._secret = secrets.token_bytes(32)
        self._arrived: dict[Hashable, Any] = {}
        self._has_arrived = threading.Condition()
        self._outbox: queue.SimpleQueue[tuple[int, Hashable, Any] | None] = queue.SimpleQueue()
        self._connections: dict[int, Connection] = {}
        self._is_closed = False
        self._sender: threading.Thread | None = None

        family, bound, public = _own_address(store_of(rank.group))
        self._listener = socket.create_server((bound, 0), family=family)
        threading.Thread(target=self._accept, name="shardmark-courier", daemon=True).start()
        keys.put(f"address/{rank.rank}", json.dumps([public, self._listener.getsockname()[1], self._secret.hex()]))

    def send(self, receiver: int, key: Hashable, value: Any) -> None:
        """Returns at once."""
        if self._sender is None:
            self._sender = threading.Thread(target=self._send_all, name="shardmark-courier", daemon=True)
            self._sender.start()
        self._outbox.put((receiver, key, value))

    def has(self, key: Hashable, within: float) -> bool:
        with self._has_arrived:
            return self._has_arrived.wait_for(lambda: key in self._arrived, within)

    def take(self, key: Hashable) -> Any:
        return self._arrived.pop(key)

    def close(self, seconds: float) -> None:
        """What is on its way out gets so long to leave."""
        if os.getpid() != self._pid:  # a fork has inherited it
            return
        if self._sender:
            self._outbox.put(None)
            self._sender.join(seconds)
        self._is_closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread that accepts
        self._listener.close()

    def _send_all(self) -> None:
        while parcel := self._outbox.get():
            receiver, key, value = parcel
            try:
                if connection := self._connect(receiver):
                    connection.send_bytes(dumps((key, value)))
            except Exception as error:
                if not self._has_left(receiver):
                    self.failure = f"could not hand samples over to rank {receiver}: {summary(error)}"
        for connection in self._connections.values():
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as end:
                end.shutdown(socket.SHUT_WR)  # a forked worker may hold a copy, so closing would not end it
            connection.close()

    def _has_left(self, receiver: int) -> bool:
        """A rank stops listening a moment before it says that it has left."""
        with suppress(Exception):  # the store may have gone too
            for waited in polls():
                if self._keys.read(f"left/{receiver}"):
                    return True
                if waited > 1:
                    break
        return False

    def _connect(self, receiver: int) -> Connection | None:
        """None if the receiver has left."""
        if receiver not in self._connections:
            waits = polls()
            while not (address := self._keys.read(f"address/{receiver}")):
                if self._is_closed or self._keys.read(f"left/{receiver}"):
                    return None
                next(waits)
            host, port, secret = json.loads(address)
            if len(self._connections) >= _MAX_CONNECTIONS:
                self._connections.pop(next(iter(self._connections))).close()
            link = socket.create_connection((host, port), timeout=60)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(True)
            connection = Connection(link.detach())
            answer_challenge(connection, bytes.fromhex(secret))
            self._connections[receiver] = connection
        return self._connections[receiver]

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                link.setblocking(True)
                threading.Thread(target=self._receive, args=(link,), name="shardmark-courier", daemon=True).start()

    def _receive(self, link: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError), Connection(link.detach()) as connection:
            deliver_challenge(connection, self._secret)
            while True:
                self._unpack(connection.recv_bytes())

    def _unpack(self, data: bytes) -> None:
        try:
            key, value = pickle.loads(data)
        except Exception as error:
            self.failure = f"could not unpack the samples that were handed to it: {summary(error)}"
            return
        with self._has_arrived:
            self._arrived[key] = value
            self._has_arrived.notify_all()


def _own_address(store: Any) -> tuple[socket.AddressFamily, str, str]:
    """Where to listen, and what to tell the others: the address by which this machine reaches the store."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host = getattr(store, "host", None) or socket.gethostname()
    try:
        family, _, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
    except socket.gaierror:  # a machine without a known name can only be a job by itself
        return socket.AF_INET, "127.0.0.1", "127.0.0.1"
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # this only picks a route, and sends nothing
        own = probe.getsockname()[0]
    if ipaddress.ip_address(own).is_loopback and host not in ("localhost", target[0]):
        return family, "", host  # a machine may know its own name as a loopback address, while others know better
    return family, own, own
