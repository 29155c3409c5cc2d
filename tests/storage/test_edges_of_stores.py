"""Mirrors, certificates, buckets and caches that misbehave, and what must stay secret."""

import datetime
import logging
import os
import random
import ssl
import stat
import subprocess
import sys
import threading
import time
import traceback
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
import torch
import torch.distributed as dist
from datasets import load_dataset
from fuzzing import fuzz_cache
from hub import Hub
from huggingface_hub import HfFileSystem
from support import ids, on_ranks, prose, resumed, saved, take, write
from typer.testing import CliRunner

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, load_once
from shardmark.cli import app
from shardmark.compat import device_setter
from shardmark.errors import FetchError
from shardmark.storage import retry
from shardmark.storage.retry import Retrier

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def from_hub(hub, repo, **options):
    write(hub.root / repo, [300, 9, 140], group=20, make=prose)
    return StatefulIterableDataset(load_dataset(repo, split="train", streaming=True), **options)


@pytest.mark.parametrize("status", [400, 401, 404, 410, "host"])
def test_an_address_that_fails_in_any_way_is_resolved_again(hub, repo, status):
    loader = StatefulDataLoader(from_hub(hub, repo, retry_seconds=5), 16)
    with Hub(hub.root) as mirror:
        hub.cdn = mirror
        assert ids(loader) == list(range(449))
        if status == "host":
            mirror.faults, mirror.rate, hub.cdn = ["drop"], 1, hub
        else:
            mirror.signature, mirror.expired_status = 1, status
        assert ids(loader) == list(range(449))


@pytest.mark.parametrize(("quota_left", "seconds"), [(40, 1), (None, 290)])
def test_a_429_waits_as_long_as_it_asks_unless_the_quota_is_spent(hub, repo, monkeypatch, quota_left, seconds):
    loader, waits, wait = StatefulDataLoader(from_hub(hub, repo), 16), [], retry._wait
    monkeypatch.setattr(retry, "_wait", lambda deadline, state: waits.append(wait(deadline, state)) or 0)
    hub.script, hub.quota_left, hub.reset_seconds = [429], quota_left, 290
    assert len(ids(loader)) == 449
    assert waits == [pytest.approx(seconds, abs=0.1)]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False).sign(
        key, hashes.SHA256()
    )
    path, pem = tmp_path_factory.mktemp("tls") / "localhost.pem", serialization.Encoding.PEM
    path.write_bytes(
        signed.public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path


@pytest.fixture
def guarded(tmp_path, certificate):
    """The URL of a file on a server with its own certificate, which wants a cookie and a parameter."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            is_allowed = self.headers.get("Cookie") == "session=open" and "key=sesame" in self.path
            return super().send_head() if is_allowed else self.send_error(403)

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=write(tmp_path, [70], "jsonl")))
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield f"https://localhost:{server.server_port}/part-000.jsonl"
    server.shutdown()
    server.server_close()


@pytest.mark.newest
def test_the_options_of_a_web_server_are_honoured_and_a_bad_certificate_fails_at_once(guarded, certificate):
    context = ssl.create_default_context(cafile=certificate)
    options = {"https": {"ssl": context, "cookies": {"session": "open"}, "params": {"key": "sesame"}}}
    source = load_dataset("json", data_files=guarded, split="train", streaming=True, storage_options=options)
    assert ids(StatefulDataLoader(source, 8, num_workers=2)) == list(range(70))
    with pytest.raises(FetchError, match=r"(?i)certificate|SSL") as caught:
        Retrier(20).call("file", partial(requests.get, guarded, timeout=5))
    assert "still after" not in str(caught.value)


LAPTOP = """
import os, sys
import datasets, torch, aiohttp  # which choose their own ways on each system
sys.modules["fcntl"] = None
del os.fork, os.pread, os.pwrite, os.geteuid, os.O_NOFOLLOW
from shardmark import StatefulDataLoader, StatefulIterableDataset

def is_odd(row):
    return row["id"] % 2

if __name__ == "__main__":
    datasets.config.USE_PARQUET_EXPORT = False
    options = {"https": {"cookies": {"session": "open"}, "params": {"key": "sesame"}}}
    for arguments, more in (((sys.argv[1],), {}), (("json",), {"data_files": sys.argv[2], "storage_options": options})):
        source = datasets.load_dataset(*arguments, split="train", streaming=True, **more)
        data = StatefulIterableDataset(source, cache_dir=sys.argv[3]).filter(is_odd).with_length()
        print(len(StatefulDataLoader(data, 5)), StatefulDataLoader(data, 2).peek()["id"].tolist())
    loader = StatefulDataLoader(data, 5, num_workers=1, multiprocessing_context="spawn")
    print(sum(len(batch["id"]) for batch in loader))
"""


@pytest.mark.newest
def test_a_system_without_forks_or_fcntl_and_with_its_own_certificates(hub, repo, tmp_path, guarded, certificate):
    from_hub(hub, repo)
    (tmp_path / "script.py").write_text(LAPTOP)
    command = [sys.executable, tmp_path / "script.py", repo, guarded, tmp_path / "cache"]
    done = subprocess.run(command, env=os.environ | {"SSL_CERT_FILE": str(certificate)}, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["45 [1, 3]", "7 [1, 3]", "35"], done.stderr[-3000:]


@pytest.mark.newest
@pytest.mark.parametrize(("device", "pins"), [("mps", False), ("cuda", True)])
def test_memory_is_pinned_only_where_torch_pins_it(monkeypatch, device, pins):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(device))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    assert bool(device_setter()) == pins


@pytest.mark.newest
def test_equal_bytes_under_kms_resume_although_their_etag_differs(bucket, tmp_path, monkeypatch):
    from moto.s3.models import FakeKey

    (client, options), data = bucket, (write(tmp_path, [70], "jsonl") / "part-000.jsonl").read_bytes()

    def upload(etag):
        monkeypatch.setattr(FakeKey, "etag", f'"{etag * 32}"')
        client.put_object(Bucket="corpus", Key="kms/a.jsonl", Body=data, ServerSideEncryption="aws:kms")
        source = load_dataset(
            "json", data_files="s3://corpus/kms/a.jsonl", split="train", streaming=True, storage_options=options
        )
        return StatefulDataLoader(source, 8)

    head = ids(first := upload("a"), 3)
    state = saved(first)
    with pytest.warns(UserWarning, match="uploaded again"):
        assert head + ids(resumed(upload("b"), state)) == list(range(70))


@pytest.mark.newest
def test_an_expired_token_is_named_and_a_failed_refresh_is_tried_again():
    from botocore.exceptions import ClientError, CredentialRetrievalError
    from s3fs.errors import translate_boto_error

    answer = {"Error": {"Code": "ExpiredToken", "Message": "It has."}, "ResponseMetadata": {"HTTPStatusCode": 400}}
    errors = [
        translate_boto_error(ClientError(answer, "GetObject")),
        CredentialRetrievalError(provider="iam", error_msg="slow"),
    ]

    def attempt():
        raise errors.pop()

    with pytest.raises(FetchError, match=r"HTTP 400 ExpiredToken$"):
        Retrier(20).call("file", attempt)
    assert not errors


def test_no_signature_or_terminal_escape_reaches_a_message_or_the_log(hub, repo, caplog):
    write(hub.root / repo, [70], "jsonl")
    with Hub(hub.root) as server:
        url = f"{server.url}/files/{repo}/part-000.jsonl?sig=s3cret"
        source = load_dataset("json", data_files=url, split="train", streaming=True)
        loader = StatefulDataLoader(StatefulIterableDataset(source, retry_seconds=0.3), 8)
        loader.state_dict()
        server.faults, server.rate = ["drop"], 1
    with caplog.at_level(logging.INFO, "shardmark"), pytest.raises(DataError) as caught:
        Retrier(0).note_retry("a\x1b[2J.jsonl", OSError("cannot reach /a.jsonl?sig=s3cret"))
        take(loader)
    told = "".join(traceback.format_exception(caught.value, limit=0)) + caplog.text
    assert "retry in" in told and "s3cret" not in told and "\x1b[2J" not in told


def test_load_once_sends_no_token_of_another_file_system(hub, repo, monkeypatch):
    HfFileSystem(token="hf_of_another_repo")
    write(hub.root / repo, [30])
    sent, broadcast = [], dist.broadcast_object_list
    monkeypatch.setattr(
        dist, "broadcast_object_list", lambda values, *more: sent.append(values[0]) or broadcast(values, *more)
    )

    def load():
        source = load_dataset(repo, split="train", streaming=True)
        return source.map(lambda row: {"columns": len(source.column_names)})

    def run(rank):
        rows = ids(StatefulDataLoader(load_once(load), 5))
        return rows, rank or b"hf_of_another_repo" in zlib.decompress(sent[0])

    (first, has_leaked), (second, _) = on_ranks(2, run)
    assert sorted(first + second) == list(range(30)) and not has_leaked


def test_the_cache_is_private_and_deletes_nothing_behind_a_link(hub, repo, tmp_path):
    root, outside = tmp_path / "cache" / "shardmark-ranges", tmp_path / "outside"
    root.mkdir(parents=True), outside.mkdir()
    kept = [outside / "0-9-00000000", root / "notes" / "mine.txt"]
    kept[1].parent.mkdir()
    for path in kept:
        path.write_bytes(bytes(300_000))
        os.utime(path, (0, 0))
    (root / ("0" * 32)).symlink_to(outside)
    assert len(ids(StatefulDataLoader(from_hub(hub, repo, cache_dir=root.parent, cache_size=100_000), 16))) == 449
    assert all(path.exists() for path in kept)
    written = [root, *(path for path in root.glob("[0-9a-f]*[1-9a-f]*/*"))]
    assert len(written) > 1 and not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in written)


def test_a_process_that_is_stopped_within_the_cache_holds_up_no_other(hub, repo, tmp_path, monkeypatch):
    data = from_hub(hub, repo, cache_dir=tmp_path)

    def run(rank):
        def stay(*arguments):
            dist.barrier()
            time.sleep(600)

        loader = StatefulDataLoader(data, 16, rank=0, world_size=1)
        if not rank:
            monkeypatch.setattr("shardmark.storage.cache.DiskCache._shrink_to", stay)
            threading.Thread(target=take, args=(loader,), daemon=True).start()
            return 449
        dist.barrier()
        return len(ids(loader))

    assert on_ranks(2, run, seconds=30) == [449, 449]


def test_damaged_cache_entries_give_no_wrong_byte():
    assert fuzz_cache(random.Random(0), 400) > 10


def test_inspect_ends_on_a_dict_that_holds_itself_and_refuses_on_an_unsafe_torch(tmp_path, monkeypatch):
    looped = {}
    looped["self"] = looped
    torch.save(looped, tmp_path / "a.pt")
    if torch.__version__ >= "2.6":
        assert "holds no shardmark state" in CliRunner().invoke(app, ["inspect", str(tmp_path / "a.pt")]).output
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
    assert "can run code" in CliRunner().invoke(app, ["inspect", str(tmp_path / "a.pt")]).output
