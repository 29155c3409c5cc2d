"""Types are recognised at any depth, and a column or field that is only named like one misleads nobody."""

import sys

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from datasets import Audio, Features, Image, LargeList, List, Value, Video
from support import ids, stream

from shardmark import StatefulDataLoader
from shardmark.formats.arrow import ArrowReader
from shardmark.pipeline.features import Caster
from shardmark.pipeline.media import has_decoders, reduce_decoder
from shardmark.pipeline.nested import types_within
from shardmark.pipeline.tables import has_views

WRAPPERS = {
    "list": pa.list_,
    "fixed list": lambda kind: pa.list_(kind, 2),
    "struct": lambda kind: pa.struct({"a": pa.int8(), "b": kind}),
    "map": lambda kind: pa.map_(pa.int8(), kind),
    "dictionary": lambda kind: pa.dictionary(pa.int8(), kind),
    "extension": pa.json_,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_walk_looks_inside_each_kind_of_type(wrap):
    assert pa.string() in list(types_within(pa.large_list(wrap(pa.string()))))


def test_a_field_named_like_a_view_is_none():
    assert not has_views((pa.struct({"page_view": pa.int64()}),))
    assert has_views((pa.int64(), pa.list_(pa.string_view())))


def test_a_field_named_json_is_cast_without_the_helpers_that_older_datasets_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets.utils.json", None)
    caster = Caster({"meta": {"json_size": Value("float64")}})
    assert caster.rows([{"meta": {"json_size": 1}}]) == [{"meta": {"json_size": 1.0}}]


def test_a_column_named_like_audio_has_no_decoders():
    assert not has_decoders(Features({"Audio(cover)": Image(), "Video(title)": Value("string")}))
    assert has_decoders(Features({"turns": List({"speech": Audio()})}))
    assert has_decoders(Features({"clips": LargeList(Video())}))


def test_a_users_class_named_like_a_decoder_is_pickled_as_usual():
    class AudioDecoder:
        made_by = "its owner"

    assert reduce_decoder(AudioDecoder()) is None


@pytest.mark.parametrize(
    ("column", "seeks"),
    [
        (pa.array([{"dictionary<en>": "a"}]), True),
        (pa.array([["a"]], pa.list_(pa.dictionary("int8", "string"))), False),
    ],
    ids=["named so", "real"],
)
def test_only_a_real_dictionary_keeps_an_arrow_file_from_seeking(tmp_path, monkeypatch, column, seeks):
    table = pa.table({"id": [0], "words": column})
    with pa.ipc.new_stream(tmp_path / "part.arrow", table.schema) as writer:
        writer.write_table(table)
    answers, can_seek = set(), ArrowReader.can_seek
    monkeypatch.setattr(ArrowReader, "can_seek", lambda reader: answers.add(can_seek(reader)) or can_seek(reader))
    features = Features(
        {"id": Value("int64"), "words": {"dictionary<en>": Value("string")} if seeks else List(Value("string"))}
    )
    source = datasets.load_dataset("arrow", data_files=str(tmp_path / "part.arrow"), streaming=True, features=features)
    StatefulDataLoader(source["train"]).explain()
    assert answers == {seeks}


@pytest.mark.parametrize(
    ("condition", "tested", "kept"),
    [
        (pc.field("text_length") > 1, ["text_length"], [1]),
        (pc.field("kind") == "text", ["kind"], [0]),
        ((pc.field("meta", "text") == 2) | pc.field("kind").isin(["x"]), ["kind", "meta"], [1]),
        (pc.scalar(True), [], [0, 1]),
    ],
    ids=["part of a name", "a value", "a nested field", "no column"],
)
def test_a_parquet_filter_reads_only_the_columns_that_it_tests(tmp_path, monkeypatch, condition, tested, kept):
    columns = {"id": [0, 1], "text": ["a", "bb"], "text_length": [1, 2], "kind": ["text", "code"]}
    pq.write_table(pa.table(columns | {"meta": [{"text": 1}, {"text": 2}]}), tmp_path / "part.parquet")
    read, iter_batches = set(), pq.ParquetFile.iter_batches

    def spy(file, rows, groups, columns, **options):
        read.update(columns)
        return iter_batches(file, rows, groups, columns, **options)

    source = stream(tmp_path, filters=condition, columns=["id"])
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", spy)
    assert sorted(ids(StatefulDataLoader(source, 2))) == kept
    assert read == {"id", *tested}
