"""Where datasets gives rows, we give the same. Where it fails, we give what was written, or an error."""

import datetime
import json
import math
from pprint import pformat

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Features, List, Value, load_dataset
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import stream

from shardmark import DataError, StatefulIterableDataset

pytestmark = [pytest.mark.newest, pytest.mark.filterwarnings("ignore")]


def ours(source, shuffled=False):
    data = StatefulIterableDataset(source, lanes=1)
    return list(data.shuffle() if shuffled else data)


CHAT = [{"messages": [{"content": "hi", "name": None}]}, {"messages": [{"content": [{"text": "a"}], "name": None}]}]


@pytest.mark.parametrize(
    ("text", "features"),
    [
        ('{"at": "2020-01-02T03:04:05Z"}\n{"at": null}', None),
        ('{"at": "2020-01-02T03:04:05+02:00"}\n{"at": "2020-01-02"}', None),
        ('{"meta": {"at": ["2020-01-02T03:04:05Z"], "n": 1}}', None),
        ("\n".join(map(json.dumps, CHAT)), None),
        ('{"x": {"k": 1}}', Features({"x": Value("string")})),
        ('[{"x": 1}, {"x": 2}]', None),
        ('[\n {"x": 1},\n {"x": 2}\n]', None),
        ('{"x": 1}{"x": 2}\n{"x": 3} {"x": 4}', None),
    ],
)
def test_json_from_bug_reports(hub, repo, text, features):
    (hub.root / repo).mkdir(parents=True)
    (hub.root / repo / "a.jsonl").write_text(text)
    for source in (
        stream(hub.root / repo, features=features),
        load_dataset(repo, streaming=True, features=features)["train"],
    ):
        assert ours(source) == list(source) != []


def test_nan_never_becomes_text(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "meta": {"tags": ["b"]}}')
    (tmp_path / "b.jsonl").write_text('{"text": NaN, "meta": {"tags": [NaN]}}')
    assert ours(stream(tmp_path))[1] == {"text": None, "meta": {"tags": [None]}}


DATES = st.sampled_from(["2020-01-02T03:04:05Z", "1999-12-31 23:59:59", "2020-01-02T03:04:05-07:00", "2021-05-06"])
LEAVES = {
    "int": (st.integers(-(2**63), 2**63 - 1) | st.integers(0, 9), Value("int64")),
    "huge": (st.integers(2**63, 2**70), Value("float64")),
    "float": (st.sampled_from([0.5, -2.0, 3, 1e300, math.inf, math.nan]), Value("float64")),
    "text": (st.sampled_from(["", "a", "é/\n", "12", "null"]), Value("string")),
    "bool": (st.booleans(), Value("bool")),
    "date": (DATES, Value("timestamp[s]")),
    "mixed": (st.sampled_from([1, "a", [1], {"k": 2}, True]), Value("string")),
}
SHAPES = st.recursive(
    st.sampled_from(sorted(LEAVES)),
    lambda inner: st.lists(inner, min_size=1, max_size=1) | st.dictionaries(st.sampled_from("abc"), inner, min_size=1),
    max_leaves=3,
)


def values_of(shape):
    if isinstance(shape, dict):
        return st.fixed_dictionaries({}, optional={key: values_of(each) for key, each in shape.items()}) | st.none()
    return st.none() | (st.lists(values_of(shape[0]), max_size=2) if isinstance(shape, list) else LEAVES[shape][0])


def feature_of(shape):
    if isinstance(shape, dict):
        return {key: feature_of(each) for key, each in shape.items()}
    return List(feature_of(shape[0])) if isinstance(shape, list) else LEAVES[shape][1]


def is_faithful(value, written):
    """Whether a value is the one that was written, in whatever type."""
    if isinstance(value, dict):
        return isinstance(written, dict) and all(is_faithful(each, written.get(key)) for key, each in value.items())
    if isinstance(value, list):
        return isinstance(written, list) and len(value) == len(written) and all(map(is_faithful, value, written))
    if isinstance(value, str) and not isinstance(written, str):
        return written is not None and is_faithful(json.loads(value), written)
    if isinstance(written, float) and not math.isfinite(written):
        return value is None or repr(value) == repr(written)
    if isinstance(value, float) and isinstance(written, int | float):
        return value == pytest.approx(written)
    return (
        value == written
        or isinstance(value, datetime.datetime)
        or (isinstance(written, str) and json.loads(written) == value)
    )


@given(st.data())
@settings(max_examples=300)
def test_any_json_against_datasets(tmp_path_factory, data):
    shape = data.draw(SHAPES)
    rows = [
        {"id": number, "x": each}
        for number, each in enumerate(data.draw(st.lists(values_of(shape), min_size=1, max_size=4)))
    ]
    folder = tmp_path_factory.mktemp("json")
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    features = data.draw(st.sampled_from([None, Features({"id": Value("int64"), "x": feature_of(shape)})]))
    try:
        source = stream(folder, features=features)
    except Exception:
        assume(False)
    try:
        expected = list(source)
    except Exception:
        expected = None
    for shuffled in (False, True):
        try:
            got = sorted(ours(source, shuffled), key=lambda row: row["id"])
        except DataError as error:
            assert expected is None
            assert "a.jsonl" in str(error)
        else:
            # Where a declared text has other types beside it, datasets puts it in quotes. We never go by neighbours.
            goes_by_neighbours = features and "mixed" in str(shape)
            assert (
                is_faithful(got, rows) if expected is None or goes_by_neighbours else pformat(got) == pformat(expected)
            )


ARRAYS = [
    pa.array(["a", None, "a longer text than twelve bytes"], pa.string_view()),
    pa.array([b"a", None, b""], pa.binary_view()),
    pa.array([["a"], None, []], pa.list_(pa.string_view())),
    pa.array(["a", None, "a"]).dictionary_encode(),
    pa.array([1, None, 2**64 - 1], pa.uint64()),
    pa.array([1, None, 3], pa.timestamp("ms", "UTC")),
    pa.array([1, None, 3], pa.duration("s")),
    pa.array([1, None, 3], pa.decimal128(9, 2)),
    pa.array([[1, 2], [3, None], [5, 6]], pa.list_(pa.int8(), 2)),
    pa.array([[{"k": "a"}], None, [None]], pa.large_list(pa.struct({"k": pa.large_string()}))),
    pa.nulls(3),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.type))
@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_arrow_types(tmp_path, kind, array):
    table = pa.table({"id": range(3), "x": array})
    if kind == "parquet":
        pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    else:
        with pa.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as writer:
            writer.write_table(table, 2)
    for shuffled in (False, True):
        assert sorted(ours(stream(tmp_path), shuffled), key=lambda row: row["id"]) == table.to_pylist()
