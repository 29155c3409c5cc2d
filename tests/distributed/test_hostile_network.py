"""What ranks send each other can run no code, and no connection or store can hold a rank up."""

import datetime
import os
import pickle
import random
import socket
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from fuzzing import fuzz_messages
from PIL import Image
from support import ids, joined, on_ranks, recipe, take, write

from shardmark import StatefulDataLoader
from shardmark.compat import store_of
from shardmark.distributed import courier, messages
from shardmark.distributed.courier import Courier
from shardmark.distributed.interface import own_address

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def test_a_message_keeps_values_and_their_types():
    image = Image.effect_noise((7, 5), 40).quantize(4)
    image.info["dpi"] = (72, 72)
    values = {
        (1, "a"): [2**70, -(2**63), None, 1.5, True, b"\0", {3}, (), [1, 2**64], datetime.datetime(2020, 1, 2, 3)],
        "arrays": [np.arange(6, dtype=">u2").reshape(2, 3).T, np.float32(2), np.array(["ab"]), np.empty((0, 2))],
        "tensors": [torch.arange(6).reshape(2, 3).T, torch.tensor(1.5, dtype=torch.bfloat16), torch.empty(0, 3)],
    }
    assert repr(messages.decode(messages.encode(values))) == repr(values)
    again = messages.decode(messages.encode(image))
    assert (again.tobytes(), again.getpalette(), again.info) == (image.tobytes(), image.getpalette(), image.info)
    others = [SimpleNamespace(), np.array([None]), print, "\ud800", np.zeros(2, [("a", int)])]
    assert [messages.encode([each]) for each in others] == [None] * 5


def test_damaged_messages_are_refused_and_nothing_else():
    assert fuzz_messages(random.Random(0), 4000) > 400


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_peer_that_sends_a_pickle_runs_no_code(tmp_path, monkeypatch):
    data = recipe(write(tmp_path / "data", [70, 50]), lanes=1).repeat(None)
    monkeypatch.setattr("shardmark.runtime.delivery.pack", lambda *_: pickle.dumps(Bomb(str(tmp_path / "ran"))))

    def run(rank):
        batches = iter(StatefulDataLoader(data, 4))
        if rank:
            with pytest.raises(RuntimeError, match="could not unpack"):
                next(batches)
        else:
            next(batches)
        dist.barrier()

    on_ranks(2, run)
    assert not (tmp_path / "ran").exists()


@dataclass
class Wrapped:
    number: int
    noise: float


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rank_makes_for_itself_what_no_message_can_carry(tmp_path, workers):
    data = recipe(write(tmp_path, [170, 9, 52]), lanes=3).shuffle(0, 20)
    data = data.map(lambda row: {"value": Wrapped(row["id"], random.random())})

    def values(batches):
        return sorted((sample["value"].number, sample["value"].noise) for sample in joined(batches))

    def run(rank):
        loader = StatefulDataLoader(data, 4, num_workers=workers, collate_fn=list)
        with pytest.warns(UserWarning, match="makes some samples again") if rank else nullcontext():
            return values(loader)

    assert sorted(set(joined(on_ranks(2, run)))) == values(StatefulDataLoader(data, 4, collate_fn=list))


def test_strangers_are_not_read_and_silent_ones_are_dropped(monkeypatch):
    monkeypatch.setattr(courier, "GREETING_SECONDS", 0.2)
    own, threads = Courier(0, "127.0.0.1"), threading.active_count()
    place = own.address.host, own.address.port
    strangers = [socket.create_connection(place, 10) for _ in range(80)]
    strangers[0].sendall(bytes(32) + courier._HEADER.pack(1, 0, 0))
    own.send(0, own.address, 7, b"value")
    assert own.has(0, 7, within=10) and own.take(0, 7) == b"value"
    for stranger in strangers[1:]:
        assert stranger.recv(1) == b""
    assert not own.has(1, 0, within=0)
    own.close(5)
    deadline = time.monotonic() + 10
    while threading.active_count() >= threads and time.monotonic() < deadline:
        time.sleep(0.01)
    assert threading.active_count() < threads
    for stranger in strangers:
        stranger.close()


@pytest.mark.parametrize(
    ("settings", "is_one_machine", "address"),
    [
        ({}, True, "127.0.0.1"),
        ({}, False, "192.0.2.5"),  # although the store's host is localhost
        ({"GLOO_SOCKET_IFNAME": "ib0,eth0"}, True, "192.0.2.5"),
        ({"GLOO_SOCKET_IFNAME": "ib0"}, True, "198.51.100.5"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, False, "198.51.100.5"),
        ({"NCCL_SOCKET_IFNAME": "^docker,eth"}, False, "198.51.100.5"),
        ({"NCCL_SOCKET_IFNAME": "=ib,eth0"}, False, "192.0.2.5"),
    ],
)
def test_a_rank_listens_on_one_interface(monkeypatch, settings, is_one_machine, address):
    interfaces = {"lo": "127.0.0.1", "docker0": "203.0.113.1", "eth0": "192.0.2.5", "ib0": "198.51.100.5"}
    listed = {name: [SimpleNamespace(family=socket.AF_INET, address=each)] for name, each in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: dict.fromkeys(interfaces, SimpleNamespace(isup=True)))
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert own_address(SimpleNamespace(host="localhost"), is_one_machine) == address


def test_samples_change_hands_while_training_blocks_the_store(tmp_path, monkeypatch):
    """Rank 0's thread is slow to send, so rank 0 is in its wait by then."""
    data, send_all = recipe(write(tmp_path, [70, 50]), lanes=1).repeat(None), Courier._send_all
    monkeypatch.setattr(Courier, "_send_all", lambda self: (time.sleep(0.3), send_all(self)))

    def run(rank):
        batches, store = iter(StatefulDataLoader(data, 4, timeout=20)), store_of(dist.group.WORLD)
        first = ids(batches, 1)
        store.set("trained", "") if rank else store.get("trained")
        return first

    assert on_ranks(2, run, seconds=30) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_fake_backend_counts_as_no_group(tmp_path):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    data = recipe(write(tmp_path, [70, 50])).shuffle()

    def run(rank):
        dist.destroy_process_group()
        dist.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
        return take(StatefulDataLoader(data, 5))

    assert on_ranks(1, run) == [take(StatefulDataLoader(data, 5, rank=1, world_size=4))]
