"""Archives, encodings, chained URLs and odd files give datasets' rows, or the clean file's, or an error."""

import bz2
import dataclasses
import gzip
import io
import json
import random
import tarfile
import zipfile

import datasets
import pyarrow as pa
import pytest
import zstandard
from datasets import Features, IterableDataset, List, Value, load_dataset
from fuzzing import fuzz_arrow
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import COMPRESS, joined, prose, resumed, row, save, saved, take

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.storage import compression
from shardmark.storage.archives import read_members
from shardmark.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def load(kind, files, **options):
    files = [str(each) for each in files] if isinstance(files, list) else str(files)
    return load_dataset(kind, data_files=files, split="train", streaming=True, **options)


def rows_of(source, workers=0, **options):
    loader = StatefulDataLoader(StatefulIterableDataset(source, **options), 7, collate_fn=list, num_workers=workers)
    return joined(loader)


def zipped(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_a_glob_within_an_archive_reads_only_its_members(tmp_path, kind):
    parts = {"train/a": range(13), "train/b": range(13, 20), "test/c": range(20, 29)}
    members = {
        f"{name}.{kind}": save(tmp_path / f"x.{kind}", list(map(row, own))).read_bytes() for name, own in parts.items()
    }
    archive, builder = zipped(tmp_path / "d.zip", members), kind.partition(".")[0].replace("jsonl", "json")

    def loader(pattern):
        return StatefulDataLoader(load(builder, f"zip://{pattern}.{kind}::{archive}").shuffle(0), 4)

    assert rows_of(load(builder, f"zip://train/*.{kind}::{archive}")) == list(map(row, range(20)))
    assert_resumes(lambda: loader("train/*"), cuts=[3])
    take(first := loader("train/a"), 2)
    with pytest.raises(StateMismatchError, match="members"):
        resumed(loader("test/c"), saved(first))


TEXTS = {
    "utf-16": "日本語 é",
    "utf-16-le": "日本語 é",
    "gbk": "中文",
    "iso-2022-jp": "日本語",
    "latin-1": "é",
    "utf-8": "日本語 é",
}


@given(st.data())
@settings(max_examples=120, phases=[Phase.generate])
def test_drawn_containers_codecs_and_encodings_give_the_clean_rows(running_hub, tmp_path_factory, data):
    """The answer is what datasets gives for plain local files in UTF-8."""
    kind, encoding = (
        data.draw(st.sampled_from(["text", "csv", "json", "json field"])),
        data.draw(st.sampled_from(list(TEXTS))),
    )
    codec, container = (
        data.draw(st.sampled_from(["", "", *COMPRESS])),
        data.draw(st.sampled_from(["", "", "zip", "members"])),
    )
    place, is_bounded = data.draw(st.sampled_from(["local", "hub", "web"])), data.draw(st.booleans())
    sizes = data.draw(st.lists(st.integers(3, 30), min_size=1, max_size=3))
    options = data.draw(
        st.sampled_from(
            {
                "text": [{}, {"keep_linebreaks": True}, {"sample_by": "document"}],
                "csv": [{}, {"nrows": 5}, {"usecols": ["text"]}],
            }.get(kind, [{}])
        )
    )
    builder, ending = kind.split()[0], {"text": "txt", "csv": "csv"}.get(kind, "json")
    options = options | ({"field": "data"} if kind == "json field" else {})
    if builder == "json":  # or else load_dataset itself looks for them, and fails on some of these files
        options |= {"features": Features(id=Value("int64"), text=Value("string"))}
    if kind == "json" and encoding.startswith("utf-16"):  # datasets cuts such a file at bytes that are no line ends
        encoding = "gbk"

    def text_of(number):
        rows = [{"id": 100 * number + at, "text": f"{TEXTS[encoding]} {at}"} for at in range(sizes[number])]
        lines = {
            "text": [each["text"] for each in rows],
            "csv": ["id,text", *(f"{each['id']},{each['text']}" for each in rows)],
            "json": [json.dumps(each, ensure_ascii=False) for each in rows],
            "json field": [json.dumps({"data": rows}, ensure_ascii=False)],
        }
        return "".join(f"{line}\n" for line in lines[kind])

    clean, repo = (
        tmp_path_factory.mktemp("clean"),
        f"org/{tmp_path_factory.mktemp('edges').name}{random.getrandbits(40)}",
    )
    for number in range(len(sizes)):
        (clean / f"{number}.{ending}").write_text(text_of(number), "utf-8")
    codec = "" if container == "zip" else codec
    files = {
        f"{number}.{ending}{'.' * bool(codec)}{codec}": COMPRESS.get(codec, bytes)(text_of(number).encode(encoding))
        for number in range(len(sizes))
    }
    (folder := running_hub.root / repo).mkdir(parents=True)
    base = {
        "local": folder,
        "hub": f"hf://datasets/{repo}",
        "web": f"{running_hub.url.replace('127.0.0.1', 'localhost')}/files/{repo}",
    }[place]
    if container:
        zipped(folder / "d.zip", files | ({"test/x.txt": b"not asked for"} if container == "members" else {}))
        names = [f"{base}/d.zip"] if container == "zip" else [f"zip://{name}::{base}/d.zip" for name in files]
    else:
        names = [f"{base}/{name}" for name, content in files.items() if (folder / name).write_bytes(content)]

    expected, source = (
        load(builder, sorted(clean.iterdir()), **options),
        load(builder, names, encoding=encoding, **options),
    )
    expected, source = ((each.skip(1) if is_bounded else each) for each in (expected, source))
    assert rows_of(source) == list(expected)


def test_json_of_several_forms_on_a_server(hub, repo):
    folder, rows = hub.root / repo, [row(number) for number in range(40)]
    save(folder / "a.jsonl", rows[:30])
    (folder / "b.jsonl").write_text(json.dumps(rows[30:35], indent=2))
    (folder / "c.jsonl.gz").write_bytes(gzip.compress(json.dumps(rows[35:], indent=2).encode()))
    features = Features(id=Value("int64"), text=Value("string"))
    for names, expected in ((["b.jsonl"], rows[30:35]), (["a.jsonl", "b.jsonl", "c.jsonl.gz"], rows)):
        assert rows_of(load("json", [f"hf://datasets/{repo}/{name}" for name in names], features=features)) == expected


@pytest.mark.parametrize("objects", [2, 900])
def test_one_object_whose_list_has_an_object_on_each_line(tmp_path, objects):
    lines = ",\n".join(json.dumps({"a": number}) for number in range(objects))
    (tmp_path / "a.json").write_text(f'{{"y": [\n{lines}\n]}}\n')
    assert rows_of(load("json", tmp_path / "a.json")) == [{"y": [{"a": number} for number in range(objects)]}]


def test_a_nested_field_that_a_later_file_lacks_is_none(tmp_path):
    first = save(tmp_path / "a.jsonl", [{"m": {"a": 1, "n": None}, "l": [{"a": 1, "n": None}]}])
    source = load("json", [first, save(tmp_path / "b.jsonl", [{"m": {"n": None}, "l": [{"n": None}]}])])
    assert rows_of(source)[1] == {"m": {"a": None, "n": None}, "l": [{"a": None, "n": None}]}


def refill():
    tokens = []
    for number in range(50):
        tokens += [number] * (1 + number % 3)
        yield {"tokens": tokens, "nested": {"tokens": tokens}}
        tokens.clear()


def test_a_generator_may_refill_one_list():
    features = Features(tokens=List(Value("int64")), nested={"tokens": List(Value("int64"))})
    source = IterableDataset.from_generator(refill, features=features)
    assert rows_of(source) == list(source)
    assert rows_of(source)[49]["nested"] == {"tokens": [49, 49]}


def tar_of(numbers):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for number in numbers:
            member, data = tarfile.TarInfo(f"{number:04d}.txt"), prose(number, 3000)["text"].encode()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zip_of(numbers):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for number in numbers:
            archive.writestr(f"{number:04d}.txt", prose(number, 3000)["text"])
    return buffer.getvalue()


WHOLE = tar_of(range(20, 70))
SOUND = {
    "two gzip members": gzip.compress(WHOLE[:30_000]) + gzip.compress(WHOLE[30_000:]),
    "two archives": gzip.compress(tar_of(range(20, 30))) + gzip.compress(tar_of(range(30, 70))),
    "two plain archives": tar_of(range(20, 30)) + tar_of(range(30, 70)),
    "padded": gzip.compress(WHOLE) + bytes(3000),
    "bzip2 -1": bz2.compress(WHOLE, 1),
    "zstd": zstandard.compress(WHOLE),
    "zip": zip_of(range(20, 70)),
}
DAMAGED = {
    **{f"cut {name}": COMPRESS[name](WHOLE)[:-cut] for name, cut in (("gz", 3), ("xz", 9000), ("bz2", 2), ("zst", 9))},
    "cut at a header": gzip.compress(WHOLE[: WHOLE.index(b"0040.txt")])[:-8],
    "wrong CRC": gzip.compress(WHOLE)[:-8] + bytes(4) + gzip.compress(WHOLE)[-4:],
    "damaged header": gzip.compress(WHOLE.replace(b"0040.txt", b"0040.tXt")),
}


@pytest.mark.parametrize("skip", [0, 1], ids=["our reader", "datasets' reader"])
@pytest.mark.parametrize("name", [*SOUND, *DAMAGED])
def test_a_shard_is_read_to_its_end_or_raises(tmp_path, name, skip):
    (tmp_path / "a.tar").write_bytes(tar_of(range(20)))
    (tmp_path / "b.tar").write_bytes((SOUND | DAMAGED)[name])
    source = load("webdataset", [tmp_path / "a.tar", tmp_path / "b.tar"])
    source = source.skip(skip) if skip else source
    if name in DAMAGED:
        with pytest.raises(DataError, match=r"b\.tar"):
            rows_of(source)
    else:
        assert [each["txt"] for each in rows_of(source)] == [prose(number, 3000)["text"] for number in range(skip, 70)]


@pytest.mark.parametrize("kind", ["txt", "csv"])
def test_compressed_text_is_checked_to_its_end_and_may_have_any_window(tmp_path, kind):
    path = save(tmp_path / f"a.{kind}", [prose(number) for number in range(900)])
    builder, data = kind.replace("txt", "text"), path.read_bytes()
    long = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=31)).compressobj()
    (tmp_path / f"long.{kind}.zst").write_bytes(long.compress(data) + long.flush())
    (tmp_path / f"cut.{kind}.zst").write_bytes(zstandard.compress(data)[:-500])
    features = Features(text=Value("string")) if kind == "txt" else Features(id=Value("int64"), text=Value("string"))
    assert rows_of(load(builder, tmp_path / f"long.{kind}.zst", features=features)) == list(load(builder, path))
    with pytest.raises(DataError, match="cut"):
        rows_of(load(builder, tmp_path / f"cut.{kind}.zst", features=features))


@pytest.mark.parametrize("builder", ["text", "csv"])
def test_a_compressed_line_is_refused_past_the_limit(tmp_path, monkeypatch, builder):
    monkeypatch.setattr(compression, "MAX_ROW_BYTES", 1 << 20)
    features = Features(text=Value("string"))
    for name, size in (("below", (1 << 20) - 1), ("above", 3 << 20)):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(b"text\n" + b"x" * size + b"\nend\n"))
    assert rows_of(load(builder, tmp_path / "below.gz", features=features))[-1] == {"text": "end"}
    with pytest.raises(DataError, match="longer than the limit of 1 MB"):
        rows_of(load(builder, tmp_path / "above.gz", features=features))


def arrow_bytes(table, make, rows=50):
    with make(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, max_chunksize=rows)
    return sink.getvalue().to_pybytes()


def test_arrow_files_of_several_forms(tmp_path):
    tables = [pa.Table.from_pylist([row(number) for number in range(start, start + 120)]) for start in (0, 120, 240)]
    end_marker = b"\xff" * 4 + bytes(4)
    in_stream, _, footer = arrow_bytes(tables[1], pa.ipc.new_file).rpartition(end_marker)
    with_dictionary = tables[2].set_column(1, "text", tables[2]["text"].dictionary_encode())
    (tmp_path / "a.arrow").write_bytes(arrow_bytes(tables[0], pa.ipc.new_stream).removesuffix(end_marker))
    (tmp_path / "b.arrow").write_bytes(in_stream + footer)
    (tmp_path / "c.arrow").write_bytes(arrow_bytes(with_dictionary, pa.ipc.new_stream))
    source = load("arrow", sorted(tmp_path.iterdir()))
    assert rows_of(source) == list(map(row, range(360)))
    assert_resumes(lambda: StatefulDataLoader(source.shuffle(0, buffer_size=9), 16), cuts=[15])


def test_a_late_resume_in_a_remote_arrow_file_asks_for_no_earlier_header(hub, repo, as_if_large):
    (hub.root / repo).mkdir(parents=True)
    table = pa.Table.from_pylist([prose(number) for number in range(3000)])
    (hub.root / repo / "a.arrow").write_bytes(arrow_bytes(table, pa.ipc.new_stream, 5))

    def make():
        return StatefulDataLoader(load("arrow", f"hf://datasets/{repo}/a.arrow"), 10)

    take(first := make(), 290)
    first.close()
    second = make()
    hub.forget()
    assert joined(batch["id"] for batch in take(resumed(second, saved(first)))) == list(range(2900, 3000))
    assert hub.requests["file"] < 100  # of 600 batches


def test_damaged_arrow_files_raise_data_errors_and_nothing_else():
    assert fuzz_arrow(random.Random(0), 200) > 20


def test_an_option_that_we_do_not_know_leaves_the_files_to_datasets(tmp_path, monkeypatch):
    from datasets.packaged_modules.json import json as module

    @dataclasses.dataclass
    class Config(module.JsonConfig):
        first_rows: int | None = None

    def generate(self, *arguments, original=module.Json._generate_tables, **named):
        return ((key, table[: self.config.first_rows]) for key, table in original(self, *arguments, **named))

    monkeypatch.setattr(module.Json, "BUILDER_CONFIG_CLASS", Config)
    monkeypatch.setattr(module.Json, "_generate_tables", generate)
    path = save(tmp_path / "a.jsonl", [row(number) for number in range(30)])
    assert rows_of(load("json", path, first_rows=4)) == list(map(row, range(4)))
    assert "read by: seeking" in StatefulDataLoader(load("json", path)).explain()


def test_a_private_name_that_is_gone_gives_the_rows_or_names_the_release(tmp_path, monkeypatch):
    from datasets.packaged_modules.text.text import Text

    source = load("text", save(tmp_path / "a.txt", [row(number) for number in range(30)]))
    mapped = source.map(dict)
    del vars(mapped._ex_iterable)["with_indices"]
    with pytest.raises(RuntimeError, match=f"datasets {datasets.__version__} builds"):
        rows_of(mapped)
    with monkeypatch.context() as renamed:
        renamed.delattr(Text, "_cast_table")
        data = StatefulIterableDataset(source)
    assert "read by: replaying" in StatefulDataLoader(data).explain()
    assert list(data) == list(source)


@pytest.mark.parametrize("layout", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_plain_and_odd_tar_headers_give_what_tarfile_gives(layout, mode):
    names = ["a.txt", "n" * 96 + ".txt", "folder/" * 20 + "b.txt", "naïve.txt", "link.txt", "c.txt", "folder", "d.txt"]
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode, format=layout) as archive:
        for number, name in enumerate(names * 3):
            member = tarfile.TarInfo(name)
            member.type = {"link.txt": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}.get(name, tarfile.REGTYPE)
            member.size, member.mtime = member.isreg() * (number * 256 - number % 3 % 2), number * 1.5
            archive.addfile(member, io.BytesIO(random.Random(number).randbytes(member.size)))
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue())) as archive:
        expected = [(member.name, archive.extractfile(member).read()) for member in archive if member.isreg()]
    assert [(each.name, each.data) for each in read_members(io.BytesIO(buffer.getvalue()))] == expected
