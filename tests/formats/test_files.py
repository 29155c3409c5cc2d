"""Untidy and broken files."""

import gzip
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from datasets import Features, Image, Value, load_dataset
from support import COMPRESS, ids, prose, recipe, resumed, row, save, saved, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset
from shardmark.formats import row_counts
from shardmark.order.sizes import SIZES
from shardmark.testing import assert_resumes

ROWS = [row(i) | {"text": f"é {i} \u2028 ✓"} for i in range(40)]
LINES = [json.dumps(each, ensure_ascii=False) for each in ROWS]
UNTIDY = {
    "no final newline": "\n".join(LINES),
    "windows": "\ufeff" + "\r\n".join(LINES) + "\r\n",
    "blank lines": "\n\n" + "\n  \n".join(LINES) + "\n\n\n",
    "padded": "".join(f"  {line}\t\n" for line in LINES),
    "joined files with marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "two objects on a line": "\n".join(LINES[:20]) + "\n".join(LINES[20:]),
    "old mac": "\r".join(LINES),
    "array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(each, indent=2) for each in ROWS),
}


def rows(data, batch_size=4):
    return sorted(
        (r for batch in StatefulDataLoader(data, batch_size, collate_fn=list) for r in batch), key=lambda r: r["id"]
    )


@pytest.mark.parametrize("form", UNTIDY)
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.filterwarnings("ignore:shardmark")
def test_untidy_json_gives_the_clean_rows(tmp_path, form, suffix, first):
    save(tmp_path / f"{'z' if first else 'a'}.jsonl", [row(99)])
    (tmp_path / f"m.jsonl{suffix}").write_bytes(COMPRESS.get(suffix[1:], bytes)(UNTIDY[form].encode()))
    data = recipe(tmp_path).shuffle()
    assert rows(data) == [*ROWS, row(99)]
    assert_resumes(lambda: StatefulDataLoader(data, 4), cuts=[1, 6])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id;text\n0;a\n", {"sep": ";"}),
        ("id\ttext\n0\ta\n", {"sep": "\t"}),
        ("Report,\nid,text\n0,a\n", {"skiprows": 1}),
        ("id, text\n0, a\n", {"skipinitialspace": True}),
    ],
)
def test_a_misread_csv_header_warns_and_the_named_option_mends_it(tmp_path, text, options, recwarn):
    (tmp_path / "a.csv").write_text(text)
    assert rows(stream(tmp_path, **options)) == [{"id": 0, "text": "a"}]
    assert not any("shardmark" in str(each.message) for each in recwarn)
    with pytest.warns(UserWarning, match=f"header may be misread.*{next(iter(options))}="):
        assert list(recipe(tmp_path, lanes=1)) == list(stream(tmp_path))


def test_compressed_files_of_several_members_and_an_odd_suffix(tmp_path):
    halves = ["".join(f"{line}\n" for line in part).encode() for part in (LINES[:9], LINES[9:])]
    for name, compress in (("a/x.jsonl.gz", gzip.compress), ("b/x.jsonl.zstd", zstandard.compress)):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(b"".join(map(compress, halves)))
        assert rows(recipe((tmp_path / name).parent)) == ROWS


def test_nan_as_python_writes_it(tmp_path):
    [first, second] = recipe(save(tmp_path / "a.jsonl", [{"x": 1.5}, {"x": math.nan}]).parent, lanes=1)
    assert first["x"] == 1.5
    assert math.isnan(second["x"])


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz"])
@pytest.mark.parametrize(
    ("bad", "workers"),
    [(b'{"id": 136, "te', 2), (b"[1]", 0), (b'{"id": "x"}', 0), (b'{"text": "\xff"}', 0), (b'{"a":' * 99_999, 0)],
    ids=["cut off", "no object", "wrong type", "no UTF-8", "too deep"],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, kind, bad, workers):
    write(tmp_path, [100], kind)
    each = [json.dumps(row(100 + i)).encode() if i != 136 else bad for i in range(300)]
    (tmp_path / f"part-001.{kind}").write_bytes(COMPRESS.get(kind[6:], bytes)(b"\n".join(each)))
    strict, got = StatefulDataLoader(recipe(tmp_path), 4, num_workers=workers), []
    with pytest.raises(DataError, match=r"part-001\.jsonl.*line 137") as failure:
        for batch in strict:
            got += batch["id"].tolist()
    assert (failure.value.file, failure.value.row) == (str(tmp_path / f"part-001.{kind}"), 136)
    lenient = resumed(StatefulDataLoader(recipe(tmp_path, on_error="skip"), 4, num_workers=workers), saved(strict))
    assert sorted(got + ids(lenient)) == [i for i in range(400) if i != 236]
    assert lenient.stats()["skipped_rows"] == 1


@pytest.mark.parametrize("suffix", ["", ".zst"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("odd", [[], [""], ['{"id":', '7777, "text": "cut"}']], ids=["no other", "blank", "cut in two"])
def test_rows_keep_their_lines_around_odd_lines(tmp_path, suffix, end, odd):
    """One line has two objects. With another odd line, the file has as many objects as lines."""
    write(tmp_path, [30], "jsonl")
    lines = [json.dumps(row(100 + number)) for number in range(300)]
    lines[200] += json.dumps(row(999))
    lines[250:250] = odd
    (tmp_path / f"z.jsonl{suffix}").write_bytes(COMPRESS.get(suffix[1:], bytes)(end.join(lines).encode()))
    loader = StatefulDataLoader(recipe(tmp_path, on_error="skip"), 1)
    line_of = {batch["id"].item(): loader.provenance()[0][0].row for batch in loader}
    assert sorted(line_of) == [*range(30), *range(100, 400), 999]
    assert [line_of[number] for number in (300, 999, 301, 399)] == [200, 200, 201, len(lines) - 1]


@pytest.mark.parametrize("kind", ["jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "parquet", "csv.gz"])
@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.filterwarnings("ignore:shardmark")
def test_a_truncated_file_is_named_or_skipped(tmp_path, kind, lanes, caplog):
    broken = write(tmp_path, [200, 3000, 200], kind, 100, prose) / f"part-001.{kind}"
    broken.write_bytes(broken.read_bytes()[:-2000])
    with pytest.raises(DataError, match=rf"part-001\.{kind}(, row \d+|: is no readable)"):
        take(StatefulDataLoader(recipe(tmp_path, lanes=lanes), 32))
    data = recipe(tmp_path, lanes=lanes, on_error="skip").shuffle()
    loader = StatefulDataLoader(data, 32)
    got = sorted(ids(loader))
    assert got == [*range(len(got) - 200), *range(3200, 3400)]
    assert loader.stats()["skipped_files"] == caplog.text.count("Skipped") == 1
    assert_resumes(lambda: StatefulDataLoader(data, 32), steps=200, cuts=[3, 11, len(got) // 32])


def test_a_corrupt_row_group_costs_only_its_rows(tmp_path):
    path = write(tmp_path, [500], group=100, make=prose) / "part-000.parquet"
    start, data = pq.read_metadata(path).row_group(2).column(1).dictionary_page_offset, path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * 500 + data[start + 500 :])
    with pytest.raises(DataError, match="row 200: row group 2"):
        take(recipe(tmp_path, lanes=1))
    for lanes in (1, 8):
        loader = StatefulDataLoader(recipe(tmp_path, lanes=lanes, on_error="skip").shuffle(), 8)
        assert (sorted(ids(loader)), loader.stats()["skipped_rows"]) == ([*range(200), *range(300, 500)], 100)


def test_an_image_that_does_not_decode(tmp_path):
    pixel = Image().encode_example(__import__("PIL.Image").Image.new("L", (1, 1)))
    source = stream(
        write(tmp_path, [9], make=lambda i: {"id": i, "image": pixel | ({"bytes": b"?"} if i == 4 else {})})
    )
    source = source.cast_column("image", Image())
    with pytest.raises(DataError, match="row 4: does not decode"):
        rows(source)
    assert [r["id"] for r in rows(StatefulIterableDataset(source, on_error="skip"))] == [0, 1, 2, 3, 5, 6, 7, 8]


@pytest.mark.parametrize("packs", [False, True])
def test_skipped_rows_count_once_wherever_the_run_is_cut(tmp_path, packs):
    write(tmp_path, [9], "jsonl")
    (tmp_path / "part-001.jsonl").write_text(
        "".join(f"{json.dumps(row(i))}\n" if i % 4 else "?\n" for i in range(9, 201))
    )
    data = recipe(tmp_path, lanes=3, on_error="skip").shuffle(0, 7).map(lambda row: {"input_ids": [row["id"]] * 3})
    data = data.pack(10, eos_token_id=0) if packs else data
    first = StatefulDataLoader(data, 4)
    for cut in [saved(first) for _ in first]:
        again = resumed(StatefulDataLoader(data, 4), cut)
        take(again)
        assert again.stats()["skipped_rows"] == 48
    with pytest.raises(DataError, match="max_skipped=47"):
        take(StatefulDataLoader(recipe(tmp_path, on_error="skip", max_skipped=47), 4))


def test_a_corpus_with_nothing_sound_does_not_pass(tmp_path):
    (tmp_path / "a.jsonl").write_text("?\n" * 9)
    source = stream(tmp_path, features=Features(id=Value("int64")))
    with pytest.raises(DataError, match="Everything"):
        take(StatefulDataLoader(StatefulIterableDataset(source, on_error="skip")))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.filterwarnings("ignore:shardmark")
def test_fields_that_drift_between_files(tmp_path, kind, order):
    files = [
        [{"id": i, "note": None, "tags": [], "odd": 1} for i in range(30)],
        [{"id": i, "note": "n", "tags": ["t"], "odd": {"a": [1]}, "late": 1} for i in range(30, 60)],
    ]
    for number, index in enumerate(order):
        save(tmp_path / f"part-{number}.{kind}", files[index])
    expected = [{key: each[key] for key in ("id", "note", "tags")} for file in files for each in file]
    for data in (recipe(tmp_path).shuffle(), stream(tmp_path).shuffle(seed=0)):
        wanted = data.select_columns(["id", "note", "tags"])
        assert rows(wanted) == expected
        assert_resumes(lambda: StatefulDataLoader(wanted, 4, collate_fn=list), cuts=[2, 9])


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_late_extra_key_is_left_out_with_a_warning(tmp_path, kind):
    save(tmp_path / f"a.{kind}", [row(0)])
    save(tmp_path / f"b.{kind}", [row(1) | {"late": 1}, {"id": 2}])
    with pytest.warns(UserWarning, match="'late'.*features="):
        assert rows(stream(tmp_path, features=Features(id=Value("int64"), text=Value("string")))) == [
            row(0),
            row(1),
            {"id": 2, "text": None},
        ]


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.zst", "parquet"])
def test_rows_of_5_mb(tmp_path, kind):
    write(tmp_path, [7], kind, 7, lambda i: {"id": i, "text": chr(97 + i) * 5_000_000})
    assert [(len(r["text"]), r["text"][-1]) for r in rows(recipe(tmp_path).shuffle(), 1)] == [
        (5_000_000, c) for c in "abcdefg"
    ]


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz"])
def test_a_line_past_the_limit_is_refused(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("shardmark.storage.compression.MAX_ROW_BYTES", 1 << 20)
    write(tmp_path, [1, 3], kind, make=lambda i: {"text": "x" * (20_000_000 if i == 2 else 1)})
    with pytest.raises(DataError, match=r"part-001.*row 1: a line is longer than the limit of 1 MB"):
        take(recipe(tmp_path, lanes=1))


@pytest.mark.parametrize("served", [False, True])
def test_a_large_row_group_is_read_in_pieces(hub, repo, served):
    from datasets import load_dataset

    texts = [prose(i, 2000)["text"] for i in range(20_000)]
    (hub.root / repo).mkdir(parents=True)
    pq.write_table(pa.table({"id": range(20_000), "text": texts}), hub.root / repo / "a.parquet", use_dictionary=False)
    assert pq.read_metadata(hub.root / repo / "a.parquet").row_group(0).total_byte_size > SIZES.whole_group
    source = load_dataset(repo, split="train", streaming=True) if served else stream(hub.root / repo)
    data = StatefulIterableDataset(source, lanes=2).shuffle()
    hub.forget()
    assert [r["text"] for r in rows(data, 100)] == texts
    assert_resumes(lambda: StatefulDataLoader(data, 500), cuts=[17, 33])


def test_lanes_share_one_decompression(hub, repo):
    from datasets import load_dataset

    size = (write(hub.root / repo, [60_000], "jsonl.zst", make=prose) / "part-000.jsonl.zst").stat().st_size
    data = StatefulIterableDataset(load_dataset(repo, split="train", streaming=True)).shuffle()
    first = StatefulDataLoader(data, 100)
    hub.forget()
    head = ids(first, 450)
    assert sorted(head + ids(resumed(StatefulDataLoader(data, 100), saved(first)))) == list(range(60_000))
    assert hub.bytes["file"] <= 2 * size


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_bad_line_deep_in_a_remote_file_is_named_by_its_byte_without_fetching_what_is_before(
    hub, repo, on_error, caplog
):
    each = [json.dumps({"id": i, "text": "x" * (3000 + i % 997)}).encode() + b"\n" for i in range(24_000)]
    each[21_100] = b'{"id": 21100, "te\n'
    (hub.root / repo).mkdir(parents=True)
    (hub.root / repo / "a.jsonl").write_bytes(b"".join(each))
    offset = sum(map(len, each[:21_100]))
    assert offset > 8 * row_counts.QUICK_REMOTE_BYTES
    source = load_dataset(repo, split="train", streaming=True)
    its_lane = StatefulIterableDataset(source, lanes=8, rank=5, world_size=8, on_error=on_error)
    hub.forget()
    if on_error == "raise":
        with pytest.raises(DataError, match=f"the line at byte {offset} is no valid row") as failure:
            take(its_lane)
        assert (failure.value.file.endswith("a.jsonl"), failure.value.row) == (True, None)
        assert "starting at column" in str(failure.value)
    else:
        assert 21_101 in [row["id"] for row in its_lane]
        assert f"the line at byte {offset}" in caplog.text
    assert hub.bytes["file"] < offset / 5


def test_a_large_zstd_file_gives_all_rows_in_front_of_its_damage(tmp_path, as_if_large):
    """Several of its pieces are decompressed at a time, and none of those may get lost with the error."""
    path = save(tmp_path / "part.jsonl.zst", [prose(number) | {"id": number**5} for number in range(3000)])
    source, packed = stream(tmp_path), path.read_bytes()
    assert len(packed) > 1.5 * SIZES.small_source
    for size in len(packed) * 7 // 10, len(packed) * 9 // 10:
        path.write_bytes(packed[:size])
        whole_lines = zstandard.ZstdDecompressor().decompressobj().decompress(packed[:size]).split(b"\n")[:-1]
        loader = StatefulDataLoader(StatefulIterableDataset(source, on_error="skip"), 64)
        assert ids(loader) == [json.loads(line)["id"] for line in whole_lines]
        assert loader.stats()["skipped_files"] == 1
