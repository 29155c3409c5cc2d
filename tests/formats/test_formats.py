"""Each format gives the rows that datasets gives, and a late resume fetches about what a fresh start does."""

import csv
import io
import json
import math
import tarfile
import zipfile
from collections import Counter
from itertools import islice

import pyarrow as pa
import pytest
from datasets import Dataset, Features, Value, load_dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import ids, prose, resumed, saved, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.formats import text as text_reader
from shardmark.formats.csv import CsvReader
from shardmark.testing import assert_resumes


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def samples(rows):
    for row in rows:
        key = f"{'long/' * 30 * (row['id'] % 5 == 0)}{row['id']:06d}"  # so that some have an extended header
        yield from ((f"{key}.txt", row["text"].encode()), (f"{key}.json", json.dumps({"id": row["id"]}).encode()))


def as_csv(rows):
    writer = csv.writer(buffer := io.StringIO())
    writer.writerows([("id", "text"), *((row["id"], row["text"].replace(". ", '."\n\n')) for row in rows)])
    return buffer.getvalue()


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".tar" in path.name:
        write_tar(path, samples(rows), "w:gz" if path.suffix == ".gz" else "w")
    elif path.suffix == ".arrow":
        table = pa.Table.from_pylist(rows)
        with (pa.ipc.new_file if len(rows) % 2 else pa.ipc.new_stream)(str(path), table.schema) as writer:
            writer.write_table(table, 170)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for start in range(0, len(rows), 400):
                archive.writestr(f"{'ba'[start % 3 > 0]}/{start}.csv", as_csv(rows[start : start + 400]))
    elif path.suffix == ".csv":
        path.write_text(as_csv(rows), newline="")
    else:
        path.write_text(
            "".join(row["text"] + ("\n", "\r\n", "\n\n", "\n\n\n")[row["id"] % 4] for row in rows), newline=""
        )


FORMATS = {  # the ending, the builder, and its options
    "tar": ("tar", "webdataset", {}),
    "tar.gz": ("tar.gz", "webdataset", {}),
    "arrow": ("arrow", "arrow", {}),
    "csv": ("csv", "csv", {"chunksize": 300}),
    "zip": ("zip", "csv", {}),
    "lines": ("txt", "text", {"keep_linebreaks": True}),
    "paragraphs": ("txt", "text", {"sample_by": "paragraph"}),
    "documents": ("txt", "text", {"sample_by": "document"}),
}


def source(folder, name, sizes, size=3000, prefix=None):
    suffix, builder, options = FORMATS[name]
    for number, count in enumerate(sizes):
        save(folder / f"{number:02d}.{suffix}", [prose(sum(sizes[:number]) + each, size) for each in range(count)])
    return load_dataset(builder, data_files=f"{prefix or folder}/*.{suffix}", split="train", streaming=True, **options)


def rows_of(data, batch_size=50, **options):
    return [row for batch in StatefulDataLoader(data, batch_size, collate_fn=list, **options) for row in batch]


@pytest.mark.parametrize("name", FORMATS)
def test_the_rows_are_those_of_datasets_and_resume(tmp_path, name):
    theirs = source(tmp_path, name, [2301, 6, 900])
    expected = list(theirs)
    assert rows_of(StatefulIterableDataset(theirs, lanes=1)) == expected
    assert rows_of(StatefulIterableDataset(theirs, lanes=1).skip(1)) == expected[1:]  # which datasets reads
    unshuffled = StatefulIterableDataset(theirs, lanes=3)
    shuffled = StatefulIterableDataset(theirs, lanes=2).shuffle(0, 40)
    for data, cuts in [(unshuffled, [23, 60]), (shuffled, [1, 47])]:
        assert Counter(map(str, rows_of(data, num_workers=2))) == Counter(map(str, expected))
        assert_resumes(lambda: StatefulDataLoader(data, 50, collate_fn=list), cuts=cuts)
    loader = StatefulDataLoader(data, 50, collate_fn=list)
    loader.seek(len(expected) // 60)
    rows, origins = loader.peek(), loader.provenance()
    alone = {file: list(_only(theirs, name, file)) for file in {file for [(_, file, _)] in origins}}
    assert rows == [alone[file][row] for [(_, file, row)] in origins]


def _only(theirs, name, file):
    _, builder, options = FORMATS[name]
    return load_dataset(builder, data_files=file, split="train", streaming=True, **options)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "tar.gz"])
def test_a_late_resume_fetches_little(hub, repo, name):
    sizes = [100, 200] * 40 if name == "documents" else [30_001 if name == "zip" else 9001, 4000]
    theirs = source(hub.root / repo, name, sizes, prefix=f"hf://datasets/{repo}")
    data = StatefulIterableDataset(theirs, lanes=1)
    for each in data, data.shuffle(0, 2, spread=2):
        rows, batch_size = (len(sizes), 1) if name == "documents" else (sum(sizes), 20)
        assert_a_late_resume_fetches_little(hub, repo, each, rows, batch_size)


def assert_a_late_resume_fetches_little(hub, repo, data, rows, batch_size):
    def loader():
        return StatefulDataLoader(data, batch_size, collate_fn=list)

    def fetched(loader):
        hub.forget()
        return take(loader, 2), hub.bytes["file"]

    first = loader()
    states = [first._snapshot() for _ in islice(first, math.ceil(rows / batch_size) * 4 // 5 + 1)]
    before, late_state = map(first._save, states[-2:])
    total = sum(path.stat().st_size for path in (hub.root / repo).iterdir())
    (_, fresh), (batches, late) = fetched(loader()), fetched(resumed(loader(), late_state))
    assert batches == take(resumed(loader(), before), 3)[1:]
    assert late <= 2 * fresh
    assert late < total / 2


@given(st.data())
@settings(max_examples=40)
def test_any_text_is_cut_between_rows(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_text(
        "".join(data.draw(st.lists(st.sampled_from(["a", "é b", "\n", "\n", "\r\n", "\r"]), max_size=80))), newline=""
    )
    options = {
        "sample_by": data.draw(st.sampled_from(["line", "paragraph", "document"])),
        "keep_linebreaks": data.draw(st.booleans()),
    }
    theirs = load_dataset("text", data_files=str(path), split="train", streaming=True, **options)
    with pytest.MonkeyPatch.context() as patch:
        size = data.draw(st.integers(1, 9))
        patch.setattr(text_reader.TextReader, "piece_bytes", lambda self: size)
        assert rows_of(StatefulIterableDataset(theirs, lanes=1)) == list(theirs)
        assert Counter(map(str, rows_of(StatefulIterableDataset(theirs)))) == Counter(map(str, theirs))


@pytest.mark.filterwarnings("ignore")
@given(st.data())
@settings(max_examples=40)
def test_any_csv_resumes_at_every_chunk(tmp_path_factory, data):
    cells = st.sampled_from(["1", "2.5", "", "a", '5" nail', '"x\ny"', '"x""\r\n,"', "true"])
    ends = st.sampled_from(["\n", "\n", "\r\n", "\n\n", "\r"])
    lines = data.draw(st.lists(st.tuples(cells, ends), min_size=1, max_size=12))
    title, options = data.draw(
        st.sampled_from(
            [("", {}), ("\ufeff", {}), ("A title\n", {"skiprows": 1}), ("", {"header": None, "names": ["a", "b"]})]
        )
    )
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_text(
        f"{title}id,value\n" + "".join(f"{n},{cell}{end}" for n, (cell, end) in enumerate(lines)), newline=""
    )
    theirs = load_dataset(
        "csv", data_files=str(path), split="train", streaming=True, chunksize=data.draw(st.integers(2, 4)), **options
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CsvReader, "piece_bytes", lambda self: 1)
        assert rows_of(StatefulIterableDataset(theirs, lanes=1)) == list(theirs)
        assert_resumes(lambda: StatefulDataLoader(StatefulIterableDataset(theirs, lanes=1), 1, collate_fn=list))


@pytest.mark.parametrize("skipped", [0, 1], ids=["read by us", "read by datasets"])
@pytest.mark.parametrize("text", ["id;text\n1;a\n2;b, c, d\n3;e, f, g, h\n", "A title\nid\n1\n1,2,3,4\n"])
def test_a_csv_that_does_not_parse_names_the_options(tmp_path, skipped, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=r"a\.csv.*sep=, skiprows="):
        rows_of(StatefulIterableDataset(stream(tmp_path)).skip(skipped))


def test_rows_of_bare_separators_and_empty_files_are_announced(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n,\n2,b\n")
    with pytest.warns(UserWarning, match="integers near them as floats"):
        rows_of(stream(tmp_path))
    write(tmp_path / "empty", [0, 0], "jsonl")
    with pytest.warns(UserWarning, match="only empty files"):
        assert rows_of(stream(tmp_path / "empty", features=Features({"id": Value("int64")}))) == []


def test_a_bad_sidecar_costs_one_sample(tmp_path):
    members = [(name, b"{oops" if name == "000017.json" else data) for name, data in samples(map(prose, range(40)))]
    write_tar(tmp_path / "a.tar", members)
    theirs = load_dataset("webdataset", data_files=str(tmp_path / "a.tar"), split="train", streaming=True)
    with pytest.raises(DataError, match=r"a\.tar, row 17.*000017"):
        rows_of(theirs)
    loader = StatefulDataLoader(StatefulIterableDataset(theirs, on_error="skip"), 4)
    assert sorted(number for batch in loader for number in batch["json"]["id"].tolist()) == [
        n for n in range(40) if n != 17
    ]
    assert (loader.stats()["skipped_rows"], loader.stats()["skipped_files"]) == (1, 0)


@pytest.mark.parametrize("name", ["tar", "arrow", "zip"])
def test_a_truncated_file_is_named_or_skipped(tmp_path, name):
    theirs = source(tmp_path, name, [50, 2000])
    path = tmp_path / f"01.{name}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 + 1])
    with pytest.raises(DataError, match=f"01.{name}"):
        rows_of(theirs)
    loader = StatefulDataLoader(
        StatefulIterableDataset(theirs, lanes=1, on_error="skip").shuffle(0, 40), 50, collate_fn=list
    )
    assert sum(map(len, loader)) >= (50 if name == "zip" else 1000)
    assert loader.stats()["skipped_files"] == 1


def test_a_damaged_tar_header_is_not_taken_for_the_end(tmp_path):
    theirs, path = source(tmp_path, "tar", [50]), tmp_path / "00.tar"
    path.write_bytes(path.read_bytes().replace(b"000031.txt", b"0000##.txt"))
    with pytest.raises(DataError, match=r"00\.tar, row 30.*header"):
        rows_of(theirs)


def test_a_dataset_in_memory_seeks_and_is_told_from_another():
    def loader(first=0, shards=3):
        data = Dataset.from_list([prose(number, 3000) for number in range(first, first + 5000)]).shuffle(seed=1)
        return StatefulDataLoader(StatefulIterableDataset(data.to_iterable_dataset(shards), lanes=4).shuffle(0, 30), 50)

    assert sorted(ids(loader())) == list(range(5000))
    assert "read by: seeking" in loader().explain()
    assert_resumes(loader, cuts=[1, 80])
    take(first := loader(), 5)
    with pytest.raises(StateMismatchError, match="contents"):
        resumed(loader(first=1), saved(first))


@pytest.mark.parametrize("has_metadata", [False, True])
def test_a_folder_resumes_without_opening_earlier_files(tmp_path, has_metadata):
    names = [f"{'cat' if number < 70 else 'dog'}/{number:03d}.png" for number in range(90)]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (1, 1), number).save(tmp_path / name)
    if has_metadata:
        (tmp_path / "metadata.jsonl").write_text(
            "".join(json.dumps({"file_name": n, "label": len(n)}) + "\n" for n in names)
        )
    theirs = load_dataset("imagefolder", data_dir=str(tmp_path), split="train", streaming=True)

    def pixels(rows):
        return [(row["image"].getpixel((0, 0)), row["label"]) for row in rows]

    def loader():
        return StatefulDataLoader(StatefulIterableDataset(theirs).shuffle(0, 10), 3, collate_fn=pixels, num_workers=1)

    whole, first = take(loader()), loader()
    assert sorted(tuple(row) for batch in whole for row in batch) == sorted(pixels(theirs))
    for _, batch in zip(range(24), first):
        assert [file for [(_, file, _)] in first.provenance()] == [str(tmp_path / names[pixel]) for pixel, _ in batch]
    for pixel, _ in (row for batch in whole[:24] for row in batch):
        (tmp_path / names[pixel]).write_bytes(b"no longer an image")
    assert take(resumed(loader(), saved(first))) == whole[24:]


def test_parquet_filters_skip_row_groups_by_their_statistics(hub, repo):
    write(hub.root / repo, [4000], group=200, make=lambda number: prose(number, 3000))
    theirs = load_dataset(repo, split="train", streaming=True, filters=[("id", ">=", 3700)])
    hub.forget()
    assert ids(StatefulDataLoader(StatefulIterableDataset(theirs, lanes=1), 50)) == list(range(3700, 4000))
    assert hub.bytes["file"] < (hub.root / repo / "part-000.parquet").stat().st_size / 4


def shuffled_csv(folder):
    return StatefulDataLoader(StatefulIterableDataset(stream(folder), lanes=2).shuffle(0, 20), 10, collate_fn=list)


def test_a_run_keeps_its_reader_when_fresh_runs_get_another(tmp_path):
    write(tmp_path, [300, 41], "csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CsvReader, "can_seek", lambda self: False)
        expected = list(shuffled_csv(tmp_path))
        take(first := shuffled_csv(tmp_path), 7)
        state = saved(first)
    assert "replaying" not in shuffled_csv(tmp_path).explain()
    with pytest.warns(UserWarning, match="a resume replays"):
        assert list(resumed(shuffled_csv(tmp_path), state)) == expected[7:]


def test_a_state_is_refused_if_its_reader_can_no_longer_read(tmp_path, monkeypatch):
    write(tmp_path, [300, 41], "csv")
    take(first := shuffled_csv(tmp_path), 7)
    monkeypatch.setattr(CsvReader, "can_seek", lambda self: False)
    with pytest.raises(StateMismatchError, match="while the 'csv' reader read a source"):
        list(resumed(shuffled_csv(tmp_path), saved(first)))
