"""Whatever is chained onto a datasets stream, we give the rows and values that plain iteration gives."""

import asyncio
import inspect
import io
import wave

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from datasets import ClassLabel, Features, IterableDataset, Value, concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from support import ids, row, save, stream, write

from shardmark import StatefulDataLoader, StatefulIterableDataset
from shardmark.testing import assert_resumes


def rich(i):
    return row(i) | {"label": i % 3, "score": None if i % 5 == 0 else i / 4, "tags": [i] * (i % 3), "meta": {"n": i}}


async def later(row):
    await asyncio.sleep(0)
    return {"late": int(row["id"]) + 1}


def mutate(row):
    row["text"] = "changed"
    return row


def doubled(table):
    return table.append_column("twice", pc.multiply(table["id"], 2))


SEEKING = {
    "shuffle": lambda s: s.shuffle(seed=1, buffer_size=7),
    "shuffle generator": lambda s: s.shuffle(generator=np.random.default_rng(2)),
    "map": lambda s: s.map(lambda row: {"next": row["id"] + 1}),
    "map in place": lambda s: s.map(mutate, remove_columns=["label"]),
    "map nothing": lambda s: s.map(),
    "map options": lambda s: s.map(lambda i, k: {"k": i * k}, input_columns="id", fn_kwargs={"k": 3}),
    "map batched": lambda s: s.map(lambda b: {"next": [i + 1 for i in b["id"]]}, batched=True, batch_size=4),
    "map more rows": lambda s: s.select_columns(["id"]).map(lambda b: {"id": list(b["id"]) * 2}, batched=True),
    "map features": lambda s: s.select_columns(["id"]).map(lambda r: r, features=Features(id=Value("float64"))),
    "map async": lambda s: s.map(later),
    "map arrow": lambda s: s.with_format("arrow").map(doubled, batched=True, batch_size=5).with_format(None),
    "map arrow rows": lambda s: s.with_format("arrow").map(doubled, remove_columns=["text"]).with_format(None),
    "map pandas": lambda s: (
        s.select_columns(["id"]).with_format("pandas").map(lambda f: f + 1, batched=True).with_format(None)
    ),
    "filter": lambda s: s.filter(lambda row: row["id"] % 3 > 0),
    "filter options": lambda s: s.filter(lambda i, k: i % k > 0, input_columns=["id"], fn_kwargs={"k": 4}),
    "filter batched": lambda s: s.filter(lambda b: [i % 2 == 0 for i in b["id"]], batched=True, batch_size=5),
    "filter arrow": lambda s: (
        s.with_format("arrow").filter(lambda t: pc.less(t["id"], 30), batched=True).with_format(None)
    ),
    "select_columns": lambda s: s.select_columns(["text", "id"]),
    "remove_columns": lambda s: s.remove_columns("meta"),
    "rename_column": lambda s: s.rename_column("text", "body"),
    "rename_columns": lambda s: s.rename_columns({"score": "a", "tags": "b"}),
    "cast": lambda s: s.cast(Features(s.features | {"id": Value("int32"), "score": Value("float32")})),
    "cast_column": lambda s: s.cast_column("label", ClassLabel(num_classes=3)).cast_column("score", Value("string")),
    "decode": lambda s: s.decode(False).decode(num_threads=2),
    "with_format torch": lambda s: s.with_format("torch"),
    "with_format numpy": lambda s: s.with_format("numpy"),
    "with_format None": lambda s: s.with_format(None),
    "skip": lambda s: s.skip(13),
    "take": lambda s: s.take(41),
    "skip all": lambda s: s.skip(1000),
    "take none": lambda s: s.take(0),
    "repeat": lambda s: s.repeat(2),
    "repeat 0": lambda s: s.repeat(0),
    "shard": lambda s: s.shard(2, 1),
    "shard strided": lambda s: s.shard(2, 0, contiguous=False),
    "reshard": lambda s: s.reshard().shard(2, 1, contiguous=False),
    "concatenate": lambda s: concatenate_datasets([s, s.filter(lambda row: row["id"] < 9)]),
    "interleave": lambda s: interleave_datasets([s, s.take(7)], stopping_strategy="all_exhausted_without_replacement"),
}
OPAQUE = {
    "map with_indices": lambda s: s.map(lambda row, i: {"index": i}, with_indices=True),
    "map drop_last_batch": lambda s: s.map(lambda b: b, batched=True, batch_size=7, drop_last_batch=True),
    "map one batch": lambda s: s.map(lambda b: {"n": [len(b["id"])] * len(b["id"])}, batched=True, batch_size=None),
    "filter with_indices": lambda s: s.filter(lambda row, i: i % 2 == 0, with_indices=True),
    "add_column": lambda s: s.add_column("extra", list(range(1000))),
    "take after shuffle": lambda s: s.shuffle(seed=0, buffer_size=9).take(20),
    "skip after filter": lambda s: s.filter(lambda row: row["id"] % 2).skip(5),
    "side by side": lambda s: concatenate_datasets([s, s.select_columns(["id"]).rename_column("id", "twin")], axis=1),
}
LAST = {  # nothing else is chained onto these
    "with_format arrow": lambda s: s.with_format("arrow"),
    "with_format pandas": lambda s: s.with_format("pandas"),
    "batch by_column": lambda s: s.batch(by_column="label"),
    "batch drop_last_batch": lambda s: s.batch(7, drop_last_batch=True),
}
COUNTED_BY_OUR_STAGES = [
    "map with_indices",
    "filter with_indices",
    "add_column",
    "take after shuffle",
    "skip after filter",
]
CHAINS = SEEKING | OPAQUE | LAST


def exact(value):
    """A value with its types, in a form that sorts."""
    if isinstance(value, pa.Table):
        return f"table {exact(value.to_pydict())}"
    if hasattr(value, "iloc"):
        return f"frame {exact(value.to_dict('list'))}"
    if isinstance(value, dict):
        return str({key: exact(value[key]) for key in sorted(value)})
    if isinstance(value, list):
        return str([exact(item) for item in value])
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{value.dtype} {value.tolist()}"
    return f"{value.mode} {value.tobytes()}" if isinstance(value, Image.Image) else repr(value)


def ours(source, **options):
    return [sample for batch in StatefulDataLoader(source, 4, collate_fn=list, **options) for sample in batch]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        kind: write(tmp_path_factory.mktemp("data"), [23, 9, 30], kind, 6, rich)
        for kind in ("parquet", "jsonl", "jsonl.gz")
    }


@pytest.fixture(scope="module")
def sources(folders):
    def generate(starts):
        return (rich(start + i) | {"score": i / 4, "tags": [i]} for start in starts for i in range(20))

    found = {kind: stream(folder)._resolve_features() for kind, folder in folders.items()}
    features = found["parquet"].features
    return found | {"generator": IterableDataset.from_generator(generate, features, {"starts": [0, 20, 40]})}


def build(name, source):
    try:
        chained = CHAINS[name](source)
        return chained, sorted(map(exact, chained))
    except Exception:
        if datasets.__version__ < "5":
            pytest.skip("this release of datasets cannot do it")
        raise


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz", "generator"])
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.filterwarnings("ignore:shardmark")
def test_each_method_gives_the_same_rows(sources, kind, name):
    chained, expected = build(name, sources[kind])
    assert sorted(map(exact, ours(chained))) == expected
    if kind == "parquet":
        is_left_to_datasets = (name in OPAQUE and name not in COUNTED_BY_OUR_STAGES) or "batch " in name
        assert ("replaying" in StatefulDataLoader(chained).explain()) == is_left_to_datasets
        assert_resumes(lambda: StatefulDataLoader(chained, 4, collate_fn=exact), cuts=[3, 9])


def test_no_method_that_returns_a_stream_is_left_out():
    methods = inspect.getmembers(IterableDataset, inspect.isfunction)
    returning = {name for name, f in methods if "IterableDataset" in str(inspect.signature(f).return_annotation)}
    covered = {name.split()[0] for name in CHAINS}
    assert {name for name in returning if not name.startswith(("_", "from_"))} <= covered | {"batch"}


@given(
    st.sampled_from(["parquet", "jsonl", "generator"]),
    st.lists(st.sampled_from([*SEEKING, *OPAQUE]), min_size=2, max_size=4),
)
@settings(max_examples=80)
def test_combinations_give_the_same_rows(sources, kind, names):
    chained = sources[kind]
    try:
        for name in names:
            chained = CHAINS[name](chained)
        expected = sorted(map(exact, chained))
    except Exception:
        assume(False)
    assert sorted(map(exact, ours(chained))) == expected


def test_batch_groups_the_same_rows(sources):
    batches = ours(sources["parquet"].batch(5))
    assert sorted(i for batch in batches for i in batch["id"]) == list(range(62))
    assert list(StatefulIterableDataset(sources["parquet"].batch(5), lanes=1)) == list(sources["parquet"].batch(5))


@pytest.mark.parametrize("strategy", ["first_exhausted", "all_exhausted"])
@pytest.mark.parametrize("sizes", [(5, 200), (200, 5), (70, 70), (32, 33)])
def test_one_lane_interleaves_exactly_as_datasets(sources, tmp_path, strategy, sizes):
    parts = [stream(write(tmp_path / str(i), [size], first=1000 * i)) for i, size in enumerate(sizes)]
    both = interleave_datasets(parts, stopping_strategy=strategy)
    assert list(StatefulIterableDataset(both, lanes=1)) == list(both)
    assert_resumes(lambda: StatefulDataLoader(StatefulIterableDataset(both, lanes=2), 16))


def test_interleaving_keeps_its_probabilities(tmp_path):
    parts = [stream(write(tmp_path / str(i), [4000], first=10_000 * i)) for i in range(2)]
    got = ids(StatefulDataLoader(interleave_datasets(parts, [0.8, 0.2], seed=0).shuffle(seed=0, buffer_size=10), 8))
    assert len(got) == len(set(got)) > 4800
    assert sum(i < 10_000 for i in got) / len(got) == pytest.approx(0.8, abs=0.01)


def test_a_shuffled_concatenation_mixes_its_parts(tmp_path):
    parts = [stream(write(tmp_path / str(i), [100] * 4, first=1000 * i)) for i in range(2)]
    got = ids(StatefulDataLoader(concatenate_datasets(parts).shuffle(seed=0, buffer_size=20), 8))
    assert sorted(got) == [*range(400), *range(1000, 1400)]
    assert 30 < sum(i < 1000 for i in got[:100]) < 70


@pytest.mark.filterwarnings("ignore:shardmark")
def test_a_stream_split_by_node_is_split_once(sources):
    parts = [ours(split_dataset_by_node(sources["generator"], rank, 3)) for rank in range(3)]
    assert sorted(sample["id"] for part in parts for sample in part) == list(range(60))


def test_a_node_of_a_newer_release_is_opaque(sources):
    class Newer(type(sources["parquet"].skip(1)._ex_iterable)):
        pass

    newer = IterableDataset(Newer(sources["parquet"]._ex_iterable, 5))
    assert sorted(ids(StatefulDataLoader(newer, 4, collate_fn=lambda rows: {"id": [r["id"] for r in rows]}))) == list(
        range(5, 62)
    )
    assert "replaying" in StatefulDataLoader(newer).explain()


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ["text", "id"]},
        {"filters": [("label", "=", 1), ("id", "in", [1, 4, 5, 40])]},
        {"filters": pc.field("score") > 3, "columns": ["id"]},
        {"columns": ["id", "label"], "features": Features(id=Value("string"), label=ClassLabel(names=list("abc")))},
    ],
)
def test_parquet_options(folders, options):
    for source in (stream(folders["parquet"], **options), stream(folders["parquet"], **options).skip(1).take(9)):
        assert list(StatefulIterableDataset(source, lanes=1)) == list(source)
        assert sorted(map(exact, ours(source))) == sorted(map(exact, source))


def test_json_values_are_cast_as_datasets_casts_them(tmp_path):
    rows = [
        {"when": "2024-01-02 03:04:05", "x": 1, "deep": {"a": [{"b": 1}]}, "mixed": 1, "big": 2**53 + 1},
        {"when": "2024-05-06", "x": 2.5, "deep": {"a": []}, "mixed": 2, "big": None},
        {"x": None, "mixed": "three" if datasets.__version__ > "5" else 3, "deep": None},
    ]
    source = stream(save(tmp_path / "a.jsonl", rows).parent)
    assert list(map(exact, StatefulIterableDataset(source, lanes=1))) == list(map(exact, source))


@pytest.mark.parametrize(  # datasets 4.0 forgets to decode after a filter
    "chain",
    [
        "shuffle",
        "map",
        pytest.param("filter", marks=pytest.mark.newest),
        "rename_column",
        "with_format torch",
        "decode",
    ],
)
def test_images_are_decoded_as_datasets_decodes_them(tmp_path, chain):
    images = [Image.new("RGB", (3, 2), (i, 0, 0)) for i in range(12)]
    datasets.Dataset.from_dict({"id": range(12), "text": ["a"] * 12, "image": images}).to_parquet(
        tmp_path / "a.parquet"
    )
    chained, expected = build(chain, stream(tmp_path))
    assert sorted(map(exact, ours(chained, num_workers=1))) == expected


@pytest.mark.ffmpeg
def test_audio_is_decoded_as_datasets_decodes_it(tmp_path):
    def sound(i):
        with wave.open(buffer := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes((np.arange(800, dtype=np.int16) * i).tobytes())
        return {"id": i, "audio": {"bytes": buffer.getvalue(), "path": None}}

    source = stream(write(tmp_path, [6], make=sound)).cast_column("audio", datasets.Audio(sampling_rate=16_000))
    heard = [{row["id"]: row["audio"]["array"].tolist() for row in rows} for rows in (source, ours(source))]
    assert heard[0] == heard[1]
    assert len(heard[1][3]) == 1600
