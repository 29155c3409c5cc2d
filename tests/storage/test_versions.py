"""A file that is replaced in mid-run is never spliced with the old one, and the same bytes resume however they came."""

import os
import time

import fsspec
import pytest
from datasets import Features, load_dataset
from s3fs import S3FileSystem
from support import SCHEMA, ids, prose, resumed, save, saved, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.storage.buckets import _content_id, _version

ROWS = [prose(number, 6000) for number in range(3000)]  # 13 MB, so many requests


def loader(source):
    return StatefulDataLoader(StatefulIterableDataset(source, lanes=1, on_error="skip"), 10)


def lines(files, **options):
    features = Features.from_arrow_schema(SCHEMA)
    return load_dataset("json", data_files=files, split="train", streaming=True, features=features, **options)


def edited(data):
    """Other text of the same size."""
    return data.replace(b" the ", b" THE ")


def assert_raises_after(replace, source):
    batches = iter(loader(source))
    next(batches)
    replace()
    with pytest.raises(DataError, match="has changed since"):
        for batch in batches:
            assert not any(" THE " in text and " the " not in text for text in batch["text"])


def test_a_branch_of_the_hub_is_pinned(hub, repo):
    path = save(hub.root / repo / "a.jsonl", ROWS)
    reading, commit = loader(lines(f"hf://datasets/{repo}/a.jsonl")), hub.keep(repo)
    batches = iter(reading)
    texts = list(next(batches)["text"])
    path.write_bytes(edited(path.read_bytes()))
    hub.signature += 1
    assert texts + [text for batch in batches for text in batch["text"]] == [row["text"] for row in ROWS]
    with pytest.raises(StateMismatchError, match=commit):
        resumed(loader(lines(f"hf://datasets/{repo}/a.jsonl")), saved(reading))


def test_a_web_server(web, repo):
    path = save(web.root / repo / "a.jsonl", ROWS)
    assert_raises_after(lambda: path.write_bytes(edited(path.read_bytes())), lines(f"{web.url}/files/{repo}/a.jsonl"))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_a_disk(tmp_path, kind):
    path = save(tmp_path / f"a.{kind}", ROWS * 4, 100)

    def replace():
        (tmp_path / "new").write_bytes(edited(path.read_bytes()) if kind != "parquet" else path.read_bytes()[::-1])
        os.replace(tmp_path / "new", path)

    options = {"chunksize": 100} if kind == "csv" else {}  # the usual chunk and the next would be the whole file
    assert_raises_after(replace, stream(tmp_path, **options))


def test_any_other_store(tmp_path):
    memory, data = fsspec.filesystem("memory"), save(tmp_path / "a.jsonl", ROWS).read_bytes()
    memory.pipe("/versions/a.jsonl", data)
    time.sleep(0.01)
    assert_raises_after(lambda: memory.pipe("/versions/a.jsonl", edited(data)), lines("memory://versions/a.jsonl"))


def upload(client, key, data, part_bytes=None):
    where = {"Bucket": "corpus", "Key": key}
    if part_bytes is None:
        return client.put_object(Body=data, **where)
    where["UploadId"], parts = client.create_multipart_upload(**where)["UploadId"], []
    for number, start in enumerate(range(0, len(data), part_bytes), 1):
        tag = client.upload_part(Body=data[start : start + part_bytes], PartNumber=number, **where)["ETag"]
        parts.append({"ETag": tag, "PartNumber": number})
    return client.complete_multipart_upload(MultipartUpload={"Parts": parts}, **where)


def test_s3(tmp_path, bucket):
    (client, options), data = bucket, save(tmp_path / "a.jsonl", ROWS).read_bytes()
    upload(client, "replaced.jsonl", data)
    source = lines("s3://corpus/replaced.jsonl", storage_options=options)
    assert_raises_after(lambda: upload(client, "replaced.jsonl", edited(data)), source)


@pytest.mark.parametrize(("first", "second"), [(None, 5 << 20), (5 << 20, 6 << 20), (5 << 20, None), (None, None)])
def test_the_same_bytes_in_other_parts_resume_and_other_bytes_do_not(tmp_path, bucket, first, second, recwarn):
    (client, options), data = bucket, save(tmp_path / "a.jsonl", ROWS).read_bytes()

    def after_upload(data, part_bytes):
        upload(client, "parts.jsonl", data, part_bytes)
        return loader(lines("s3://corpus/parts.jsonl", storage_options=options))

    before = after_upload(data, first)
    take(before, 3)
    state = saved(before)
    assert ids(resumed(after_upload(data, second), state), 1) == list(range(30, 40))
    assert any("uploaded again" in str(each.message) for each in recwarn) == (first != second)
    with pytest.raises(StateMismatchError, match="contents"):
        resumed(after_upload(edited(data), second), state)


@pytest.mark.parametrize("files", [2, 20])
def test_named_keys_need_no_right_to_list(tmp_path, bucket, files, monkeypatch):
    client, options = bucket
    keys = [f"unlisted/{path.name}" for path in sorted(write(tmp_path, [7, 2] * (files // 2), "jsonl").iterdir())]
    for key in keys:
        upload(client, key, (tmp_path / key.partition("/")[2]).read_bytes())
    source = lines([f"s3://corpus/{key}" for key in keys], storage_options=options)

    async def refuse(*args, **kwargs):
        raise PermissionError("Access Denied")

    monkeypatch.setattr(S3FileSystem, "_lsdir", refuse)
    assert ids(loader(source)) == list(range(9 * files // 2))


def test_the_ids_of_googles_and_azures_stores():
    """The entries are shaped as gcsfs and adlfs give them. An etag there changes with each upload."""
    google = {"etag": "CKih16GjycICEAE=", "generation": "1700000000000001", "crc32c": "yZRlqg=="}
    assert _content_id(google) == _content_id(google | {"etag": "other", "generation": "2"}) != ""
    assert _version(google) != _version(google | {"generation": "2"})
    azure = {"etag": '"0x8DB1"', "content_settings": {"content_md5": bytearray(range(16))}}
    assert _content_id(azure) == _content_id(azure | {"etag": '"0x8DB2"'}) != ""
    assert _content_id(azure | {"content_settings": {"content_md5": None}}) == ""
    assert _version(azure) == '"0x8DB1"'
