"""What keeps memory and open files bounded changes no row. benchmarks/memory.py measures the memory itself."""

import resource
from unittest.mock import patch

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import zstandard
from support import ids, on_ranks, prose, recipe, resumed, saved, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, mix
from shardmark.reports import memory
from shardmark.sources.source import Source
from shardmark.stages.tokenize import Tokenize
from shardmark.testing import assert_resumes


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl.gz"])
def test_a_hundred_sources_run_with_few_open_files(tmp_path, kind):
    folder = write(tmp_path, [700, 30] * 6, kind, 50, lambda number: prose(number, 6000))
    source = stream(folder)

    def run(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        sources = {
            str(n): StatefulIterableDataset(source).shuffle(n, 10) for n in range(100 if kind == "parquet" else 20)
        }
        return len(ids(StatefulDataLoader(mix(sources, dict.fromkeys(sources, 1)), 32), 40))

    assert on_ranks(1, run) == [1280]


@pytest.mark.parametrize("shuffled", [False, True])
def test_repeated_values_come_out_as_they_were_written(tmp_path, shuffled):
    texts = [None if number % 97 == 0 else f"{number % 7} " * (20_000 if number % 7 else 3) for number in range(2600)]
    table = pa.table({"id": range(2600), "text": texts})
    pq.write_table(table[:2000], tmp_path / "a.parquet", row_group_size=1500)
    pq.write_table(table[2000:], tmp_path / "b.parquet", use_dictionary=False, row_group_size=100)

    def make():
        data = recipe(tmp_path, lanes=2)
        return StatefulDataLoader(data.shuffle(0, 30) if shuffled else data, 50, collate_fn=list)

    rows = [row for batch in make() for row in batch]
    assert sorted(rows, key=lambda row: row["id"]) == table.to_pylist()
    assert_resumes(make, cuts=[3, 20, 41])


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst"])
def test_millions_of_blank_lines(tmp_path, suffix):
    data = b'{"id": 0}\n' + b"\n" * 3_000_000 + b'{"id": 1}\r\n' + b"\r\n" * 500_000 + b'{"id": 2}'
    (tmp_path / f"a.{suffix}").write_bytes(zstandard.compress(data) if suffix.endswith("zst") else data)
    loader = StatefulDataLoader(recipe(tmp_path, lanes=1), 3)
    assert ids(loader, 1) == [0, 1, 2]
    assert [origin.row for [origin] in loader.provenance()] == [0, 3_000_001, 3_500_002]


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst"])
@pytest.mark.parametrize("excess", [0, 1, 3 << 20])
def test_the_limit_of_a_line_is_exact(tmp_path, monkeypatch, suffix, excess):
    monkeypatch.setattr("shardmark.storage.compression.MAX_ROW_BYTES", 5 << 20)
    write(tmp_path, [3], suffix)
    long_line = b'{"id": 4, "text": "%s"}' % (b"x" * ((5 << 20) - 21 + excess))
    assert len(long_line) == (5 << 20) + excess
    data = b'{"id": 3}\n' + long_line + b'\n{"id": 5}\n'
    (tmp_path / f"part-001.{suffix}").write_bytes(zstandard.compress(data) if suffix.endswith("zst") else data)
    loader = StatefulDataLoader(recipe(tmp_path, lanes=1).select_columns("id"))
    if not excess:
        assert ids(loader) == list(range(6))
        return
    with pytest.raises(DataError, match=r"part-001.*row 1.*limit of 5 MB"):
        take(loader)


def test_page_checksums_are_verified_on_request(tmp_path):
    path = tmp_path / "a.parquet"
    table = pa.Table.from_pylist(list(map(prose, range(300))))
    pq.write_table(table, path, compression="none", write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b" the ", b" THE ", 1))
    assert len(ids(StatefulDataLoader(stream(tmp_path)))) == 300
    options = pyarrow.dataset.ParquetFragmentScanOptions(page_checksum_verification=True)
    with pytest.raises(DataError, match="checksum"):
        take(StatefulDataLoader(stream(tmp_path, fragment_scan_options=options)))


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_buffers_that_will_not_fit_are_announced_before_any_row_is_used(tmp_path, monkeypatch, kind):
    write(tmp_path, [300, 100], kind, 50, lambda number: {"id": number, "text": f"{number:05}" * 20_000})
    monkeypatch.setattr(memory, "_memory_of_a_rank", lambda: 30e6)

    def fail(row):
        raise AssertionError

    with pytest.warns(UserWarning, match="Lower buffer_size"), pytest.raises(DataError):
        take(StatefulDataLoader(recipe(tmp_path).shuffle().map(fail)))
    first = StatefulDataLoader(recipe(tmp_path).shuffle())
    with pytest.warns(UserWarning, match="Lower buffer_size"):
        take(first, 1)
    with pytest.warns(UserWarning, match="Lower buffer_size"):
        take(resumed(StatefulDataLoader(recipe(tmp_path).shuffle()), saved(first)), 1)
    loader = StatefulDataLoader(recipe(tmp_path).shuffle(0, 10))
    take(loader, 1)
    assert not loader._loop.reports._warned


def test_sources_share_a_tokenizers_encoder(tmp_path, gpt2):
    sources = {name: recipe(write(tmp_path, [9])).tokenize(gpt2) for name in "abc"}
    assert len({id(node.encoder) for node in mix(sources, dict.fromkeys("abc", 1))._node.find(Tokenize)}) == 1


def test_a_source_keeps_its_places_when_others_join_the_mixture(tmp_path):
    write(tmp_path / "big", [5000, 1000] * 4, "jsonl", make=lambda number: prose(number, 6000))
    write(tmp_path / "small", [9], first=10**6)

    def loader(others):
        sources = {"big": recipe(tmp_path / "big", lanes=1).shuffle(0, 50)}
        sources |= {str(number): recipe(tmp_path / "small") for number in range(others)}
        return StatefulDataLoader(mix(sources, dict.fromkeys(sources, 0) | {"big": 1}), 64)

    first = loader(0)
    head, state = take(first, 20), saved(first)
    assert take(resumed(loader(6), state), 20) == take(first, 20)
    assert take(loader(6), 20) != head  # a fresh run shares its memory among seven


@pytest.mark.parametrize(("buffer_size", "measures"), [(10, False), (20, True)])
def test_a_resume_measures_no_row_if_usual_ones_fit(tmp_path, monkeypatch, buffer_size, measures):
    def loader():
        return StatefulDataLoader(recipe(tmp_path, lanes=1).shuffle(0, buffer_size))

    write(tmp_path, [300, 100], "jsonl", 50, lambda number: prose(number, 20_000))
    monkeypatch.setattr(memory, "_memory_of_a_rank", lambda: 20e6)
    with patch.object(Source, "measure_row", autospec=True, side_effect=Source.measure_row) as measure:
        take(first := loader(), 2)
        assert measure.called
        measure.reset_mock()
        take(resumed(loader(), saved(first)), 1)
        assert measure.called == measures
