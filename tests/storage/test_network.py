"""Whatever the network does, the batches are those of a clean run, or an error names the cause."""

import json
import time

import pytest
from datasets import Features, load_dataset
from hub import Hub
from support import SCHEMA, ids, prose, resumed, row, save, saved, stream, take, write
from torchdata.stateful_dataloader import StatefulDataLoader as TorchdataLoader

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.order.sizes import SIZES

KINDS = ["parquet", "jsonl", "jsonl.gz", "jsonl.zst", "txt.gz", "csv"]
TOKEN = "hf_" + "s3cret" * 5


def loader(source, workers=0, batch_size=8, **options):
    return StatefulDataLoader(
        StatefulIterableDataset(source, **options).shuffle(0, 50), batch_size, num_workers=workers
    )


def remote(repo, **options):
    return load_dataset(repo, split="train", streaming=True, **options)


SCRIPTS = {"cuts": ["cut"] * 8, "429s": [429] * 6, "all": ["stall", 503, "drop", 500, "cut", None, 502, "stall"]}


@pytest.mark.parametrize(
    ("kind", "faults"),
    [  # What a cut body does depends on the format. A refusal comes before any byte, so it does not.
        *((kind, "cuts") for kind in KINDS),
        *((kind, "all") for kind in ("parquet", "jsonl.gz", "txt.gz", "csv")),
        *((kind, "429s") for kind in ("jsonl", "jsonl.zst")),
    ],
)
def test_faults_in_a_row_change_nothing(hub, repo, kind, faults):
    script = SCRIPTS[faults]
    clean = take(loader(stream(write(hub.root / repo, [1500], kind, 300, prose)), lanes=1))
    faulty = loader(remote(repo), lanes=1, retry_seconds=8 if "stall" in script else 600)
    faulty.explain()
    hub.script, hub.stall_seconds = list(script), 3
    assert take(faulty) == clean
    assert faulty.stats()["retries"] >= min(hub.injected, 3) >= 3


@pytest.mark.parametrize("kind", KINDS)
def test_random_faults_and_a_resume_change_nothing(hub, repo, kind):
    clean = take(loader(stream(write(hub.root / repo, [300] * 9, kind, 100, prose))))
    source = remote(repo)
    hub.faults, hub.rate = ["cut", "drop", 429, 503], 0.3
    first = loader(source, 2, on_error="skip")
    head = take(first, 150)
    assert head + take(resumed(loader(source, 3, on_error="skip"), saved(first))) == clean


def test_a_rate_limit_is_waited_out(hub, repo):
    source = remote(write(hub.root / repo, [20]) and repo)
    hub.script, hub.reset_seconds, began = [429], 1, time.monotonic()
    assert len(ids(loader(source))) == 20
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize(
    ("kind", "status", "cause"),
    [("parquet", 401, "token"), ("jsonl.gz", 403, "denied"), ("parquet", 404, "not there"), ("csv", 404, "not there")]
    + [(kind, 503, "HTTP 503.*retry_seconds=0.3") for kind in ("parquet", "jsonl.gz", "csv")],
)
def test_a_lasting_fault_is_named_never_skipped_and_loses_nothing(hub, repo, kind, status, cause):
    hub.frozen = True
    clean = ids(loader(stream(write(hub.root / repo, [100] * 30, kind, 100)), lanes=1))
    failing, got = loader(remote(repo), 1, lanes=1, on_error="skip", retry_seconds=0.3), []
    hub.script = [None] * 25 + [status] * 999
    with pytest.raises(DataError, match=rf"{repo}@\w+/part-\d+\.{kind}.*{cause}"):
        for batch in failing:
            got += batch["id"].tolist()
    assert status == 503 or hub.injected <= 30  # once for each file that was being read
    hub.reset()
    assert got + ids(resumed(loader(remote(repo), lanes=1), saved(failing))) == clean == got + ids(failing)


@pytest.mark.parametrize(
    ("kind", "method"), [("parquet", "fork"), ("jsonl.gz", "fork"), ("csv", "fork"), ("csv", "spawn")]
)
def test_requests_are_frugal(hub, repo, method, kind, monkeypatch):
    monkeypatch.setattr(type(SIZES), "small_source", 1000)  # each worker reads all of a small source
    hub.page, hub.frozen = 70, True
    source = remote(write(hub.root / repo / "data", [20] * 200, kind, 20) and repo)
    hub.forget()
    data = StatefulIterableDataset(source, lanes=2)
    frugal = StatefulDataLoader(data, 20, num_workers=2, multiprocessing_context=method)
    frugal.peek()
    assert hub.rationed["api"] == 0
    assert hub.rationed["resolvers"] <= hub.requests["file"] <= 10
    hub.forget()
    assert sorted(ids(frugal)) == list(range(4000))
    assert hub.rationed["api"] == 0
    assert hub.rationed["resolvers"] <= 200
    assert hub.requests["file"] <= 200 * (3 if kind == "parquet" else 1)


def test_a_footer_is_fetched_once(hub, repo):
    size = save(hub.root / repo / "a.parquet", list(map(prose, range(4000))), 100).stat().st_size
    reading = loader(remote(repo))
    hub.forget()
    take(reading), take(reading)
    assert sum((entry[2] or "").endswith(f"-{size - 1}") for entry in hub.log) == 1


def test_only_the_wanted_columns_are_fetched(hub, repo):
    size = save(hub.root / repo / "a.parquet", [prose(i, 3000) for i in range(4000)], 1000).stat().st_size
    source = remote(repo).remove_columns("text")
    hub.forget()
    assert len(ids(loader(source, lanes=2))) == 4000
    assert hub.bytes["file"] < size / 20


def test_a_late_resume_fetches_little(hub, repo):
    write(hub.root / repo, [25_000] * 4, group=1000, make=lambda i: prose(i, 4500))
    source = remote(repo).shuffle(seed=0, buffer_size=1000)

    def fetched(make, resume):
        late = make()
        if resume:
            first = make()
            assert sum(1 for _ in zip(range(2500), first)) == 2500
            late.load_state_dict(first.state_dict())
            del first
        hub.forget()
        take(late, 16)
        return hub.bytes["file"]

    def ours():
        return StatefulDataLoader(StatefulIterableDataset(source, lanes=1), 32)

    fresh, late, theirs = fetched(ours, False), fetched(ours, True), fetched(lambda: TorchdataLoader(source, 32), True)
    print(f"fresh {fresh / 1e6:.1f} MB, resumed {late / 1e6:.1f} MB, datasets with torchdata {theirs / 1e6:.1f} MB")
    assert late <= min(2 * fresh, theirs / 4)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_token_opens_private_data_and_goes_nowhere_else(hub, repo, kind, caplog):
    write(hub.root / repo, [100, 100], kind)
    hub.token = TOKEN
    caplog.set_level("INFO", "shardmark")
    with Hub(hub.root) as hub.cdn:
        private = loader(remote(repo, token=TOKEN), 2, retry_seconds=0.3)
        hub.cdn.script = [503]
        assert len(ids(private, 20)) == 160
        hub.cdn.script = [503] * 999
        with pytest.raises(DataError) as failure:
            take(private)
        assert hub.cdn.log
        assert not any(entry[3] for entry in hub.cdn.log)
        hub.cdn.script = []
        told = str([private.state_dict(), str(failure.getrepr()), caplog.text, private.explain(), private.provenance()])
    assert "s3cret" not in told
    assert "Signature" not in told


def test_a_new_commit_resumes_unless_the_files_changed(hub, repo):
    write(hub.root / repo, [50, 50], "jsonl")
    first, pinned = loader(remote(repo)), hub.keep(repo)
    head, whole = ids(first, 3), take(loader(remote(repo)))
    (hub.root / repo / "NOTICE.md").write_text("Only this is new.")
    assert take(resumed(loader(remote(repo)), saved(first))) == whole[3:]
    edited = hub.root / repo / "part-000.jsonl"
    edited.write_text(edited.read_text().replace("row", "ROW"))
    with pytest.raises(StateMismatchError, match=f"revision='{pinned}'"):
        resumed(loader(remote(repo)), saved(first))
    assert take(resumed(loader(remote(repo, revision=pinned)), saved(first))) == whole[3:]
    assert head + ids(resumed(loader(stream(hub.root / ".old" / pinned)), saved(first))) == [
        i for b in whole for i in b["id"]
    ]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz", "csv"])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_plain_web_server(web, repo, kind, ranges, recwarn):
    clean = take(loader(stream(write(web.root / repo, [200, 90], kind, 50, prose))))
    urls = [f"{web.url}/files/{repo}/part-00{i}.{kind}" for i in range(2)]
    source = load_dataset(
        {"j": "json", "p": "parquet", "c": "csv"}[kind[0]], data_files=urls, split="train", streaming=True
    )
    first = loader(source)
    web.ranges = ranges
    head = take(first, 1)
    web.faults, web.rate = ["cut", 503], 0.2
    assert head + take(resumed(loader(source, 2), saved(first))) == clean
    assert ranges or kind in ("jsonl.gz", "csv") or any("ignores Range" in str(each.message) for each in recwarn)


def test_a_file_that_changes_in_mid_run_is_noticed(web, repo):
    write(web.root / repo, [200], "jsonl")
    url = f"{web.url}/files/{repo}/part-000.jsonl?key=s3cret"
    reading = loader(load_dataset("json", data_files=url, split="train", streaming=True), on_error="skip")
    reading.peek()
    save(web.root / repo / "part-000.jsonl", list(map(row, range(300))))
    with pytest.raises(DataError, match=r"part-000\.jsonl: it had \d+ bytes"):
        take(reading)


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.zst", "csv"])
def test_a_bucket(tmp_path, bucket, kind):
    (client, options), builder = bucket, {"j": "json", "p": "parquet", "c": "csv"}[kind[0]]
    clean = take(loader(stream(write(tmp_path, [200, 90], kind, 100)), lanes=2))
    features = Features.from_arrow_schema(SCHEMA)  # datasets itself cannot open a compressed file in a bucket
    for path in tmp_path.iterdir():
        client.put_object(Bucket="corpus", Key=f"{kind}/{path.name}", Body=path.read_bytes())
    source = load_dataset(
        builder,
        data_files=f"s3://corpus/{kind}/*",
        split="train",
        streaming=True,
        storage_options=options,
        features=features,
    )
    first = loader(source, 2, lanes=2)
    assert take(first, 9) + take(resumed(loader(source, lanes=2), saved(first))) == clean
    assert "s3cret" not in json.dumps(first.state_dict())
    client.delete_object(Bucket="corpus", Key=f"{kind}/part-001.{kind}")
    with pytest.raises(DataError, match=rf"s3://corpus/{kind}/part-001.*not there"):
        take(first)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_an_answer_with_another_range_than_was_asked_for_is_retried(hub, repo, kind):
    clean = take(loader(stream(write(hub.root / repo, [1500, 90], kind, 300, prose))))
    faulty = loader(remote(repo))
    faulty.explain()
    hub.script = ["shift"] * 9
    assert take(faulty) == clean
    assert faulty.stats()["retries"] >= 5
