"""Looking inside a run: provenance, seek, skip, explain and stats."""

from pathlib import Path

import pytest
from support import FORMATS, Tally, ids, on_ranks, prose, recipe, resumed, saved, stream, take, write

from shardmark import Origin, StatefulDataLoader, mix


def number(origin, size):
    return int(Path(origin.file).name[5:8]) * size + origin.row


@pytest.mark.parametrize("kind", FORMATS)
def test_provenance_names_the_file_and_row(tmp_path, kind):
    source = stream(write(tmp_path, [120] * 3, kind)).skip(7).shuffle(seed=0, buffer_size=9)
    loader = StatefulDataLoader(source.filter(lambda row: row["id"] % 3).map(dict, batched=True), 5, num_workers=2)
    for batch in loader:
        assert [[number(origin, 120) for origin in each] for each in loader.provenance()] == batch["id"][
            :, None
        ].tolist()
    assert loader.provenance()[0][0].source == "data"


@pytest.mark.parametrize("mode", ["concat", "whole"])
def test_provenance_through_packing_and_mixing(tmp_path, mode):
    def part(name, first):
        data = recipe(write(tmp_path / name, [50, 50], first=first)).shuffle()
        return data.map(lambda row: {"input_ids": [row["id"]] * (1 + row["id"] % 13)})

    data = mix({"web": part("web", 1000), "code": part("code", 2000)}, {"web": 1, "code": 1})
    loader = StatefulDataLoader(data.pack(20, mode, eos_token_id=0, window=4).shuffle(0, 9), 4)
    for _, batch in zip(range(60), loader):
        for tokens, origins in zip(batch["input_ids"].tolist(), loader.provenance(), strict=True):
            found = [{"web": 1000, "code": 2000}[origin.source] + number(origin, 50) for origin in origins]
            lone_eos = mode == "concat" and tokens[0] == 0
            assert set(found[lone_eos:]) <= set(tokens) - {0} <= set(found)


def test_a_map_that_changes_the_number_of_rows_names_its_whole_batch(tmp_path):
    data = recipe(write(tmp_path, [3]), lanes=1).map(lambda b: {"id": [0]}, batched=True, remove_columns="text")
    loader = StatefulDataLoader(data)
    take(loader)
    assert loader.provenance() == [[Origin("data", str(tmp_path / "part-000.parquet"), row) for row in range(3)]]


@pytest.mark.parametrize("kind", ["finite", "endless", "map-style"])
@pytest.mark.filterwarnings("ignore:shardmark")
def test_seek_and_skip(tmp_path, kind):
    data = recipe(write(tmp_path, [170, 30], group=20)).shuffle(0, 9).filter(lambda row: row["id"] % 40 < 30)
    data = {"finite": data, "endless": data.repeat(None), "map-style": range(150)}[kind]
    whole, loader = take(StatefulDataLoader(data, 4), 38), StatefulDataLoader(data, 4)
    for step in (30, 5, 37, 0, 36):
        loader.seek(step)
        assert take([loader.peek()]) + take(loader, 1) == [whole[step]] * 2
    loader.seek(2)
    loader.skip(30)
    assert take(resumed(StatefulDataLoader(data, 4), saved(loader)), 6) == whole[32:]
    loader.seek(0)
    batches = iter(loader)
    head = take(batches, 3)
    loader.skip(10)
    assert head + take(batches, 25) == whole[:3] + whole[13:]
    if kind != "endless":
        loader.seek(99)
        with pytest.raises(IndexError, match="no batch 99"):
            loader.peek()
        assert (take(loader), loader.epoch) == ([], 1)


def test_one_process_finds_the_batch_of_a_many_rank_run(tmp_path):
    calls = Tally()
    data = recipe(write(tmp_path, [3000] * 2, group=50)).shuffle(0, 20).map(calls)

    def run(rank):
        loader, log = StatefulDataLoader(data, 4), []
        for batch in loader:
            log.append((batch["id"].tolist(), saved(loader)))
        return log

    logs = on_ranks(3, run)
    laptop = resumed(StatefulDataLoader(data, 12), logs[0][399][1])
    one_rank = resumed(StatefulDataLoader(data, 4, rank=2, world_size=3), logs[0][399][1])
    for step in (420, 410):
        calls.read()
        laptop.seek(step)
        assert laptop.peek()["id"].tolist() == [i for log in logs for i in log[step][0]]
        assert [number(origin, 3000) for [origin] in laptop.provenance()] == [i for log in logs for i in log[step][0]]
        assert calls.read() < 2000
    one_rank.seek(420)
    assert one_rank.peek()["id"].tolist() == logs[2][420][0]


def test_steps_count_on_after_a_change_of_batch_size(tmp_path):
    data = recipe(write(tmp_path, [400]))
    first = StatefulDataLoader(data, 4)
    take(first, 10)
    second = resumed(StatefulDataLoader(data, 8), saved(first))
    second.seek(12)
    assert ids(second, 1) == ids(StatefulDataLoader(data, 4))[56:64]
    with pytest.raises(ValueError, match="cannot be placed"):
        second.seek(3)


def test_explain_gives_the_plan(tmp_path):
    parts = {
        kind: recipe(write(tmp_path / kind, [99], kind), lanes=8).shuffle()
        for kind in ("parquet", "jsonl.gz", "csv.gz")
    }
    text = StatefulDataLoader(mix(parts, dict.fromkeys(parts, 1)), 4, num_workers=2, rank=0, world_size=6).explain()
    reading = [line.split(": ")[1] for line in text.splitlines() if "read by" in line]
    assert reading == ["replaying", "decompressing", "seeking"]
    for line in (
        "lanes per rank: 3",
        "lanes per worker: 2",
        "repeated reads (1 is none): 12.0",  # data this small is read by each of the two workers of the six ranks
        "expected memory",
        "resume: ",
    ):
        assert line in text


def test_stats_count_what_was_delivered_across_a_resume(tmp_path, gpt2):
    data = recipe(write(tmp_path, [90, 30], make=prose), lanes=2).shuffle().tokenize(gpt2).repeat(3)
    first = StatefulDataLoader(data, 4, collate_fn=list, num_workers=2)
    tokens = sum(len(sample["input_ids"]) for batch in take(first, 35) for sample in batch)
    assert {
        "rows": 140,
        "rows/data": 140,
        "tokens": tokens,
        "passes/data": 1,
        "step": 35,
    }.items() <= first.stats().items()
    second = resumed(StatefulDataLoader(data, 4, collate_fn=list), saved(first))
    take(second)
    stats = second.stats()
    assert (stats["rows"], stats["tokens"]) == (
        360,
        3 * sum(len(gpt2(prose(i)["text"])["input_ids"]) for i in range(120)),
    )
    assert stats["wait_seconds"] > 0
    assert all(type(value) in (int, float) for value in stats.values())
