"""Users' functions that fail, that await, and that are stages of their own; and samples that hold decoders."""

import asyncio
import io
import random
import wave
from itertools import chain

import datasets
import pytest
from support import ids, recipe, resumed, saved, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.testing import assert_resumes


def invert(number):
    return 1 / (number % 13)


async def invert_later(row):
    return {"inverse": invert(row["id"])}


FAILING = {
    "map": lambda data: data.map(lambda row: {"inverse": invert(row["id"])}, on_error="skip"),
    "filter": lambda data: data.filter(invert, input_columns="id", on_error="skip"),
    "batched": lambda data: data.map(
        lambda b: {"x": list(map(invert, b["id"]))}, batched=True, batch_size=9, on_error="skip"
    ),
    "async": lambda data: data.map(invert_later, on_error="skip"),
}


@pytest.mark.parametrize("name", FAILING)
def test_a_row_on_which_a_function_raises_is_skipped(tmp_path, name, caplog):
    write(tmp_path, [200, 7, 60])

    def make(**options):
        return StatefulDataLoader(FAILING[name](recipe(tmp_path, lanes=2, **options).shuffle(0, 20)), 8)

    loader = make()
    assert sorted(ids(loader)) == [number for number in range(267) if number % 13]
    assert loader.stats()["skipped_rows"] == 21
    assert "part-002.parquet, row 1: the function" in caplog.text
    assert_resumes(make, cuts=[1, 9, 30])
    with pytest.raises(DataError, match="max_skipped=20"):
        take(make(max_skipped=20))


def test_a_function_that_fails_on_other_rows_after_a_resume_is_noticed(tmp_path):
    def make(period):
        data = recipe(write(tmp_path, [300]), lanes=1).map(lambda row: {"x": 1 / (row["id"] % period)}, on_error="skip")
        return StatefulDataLoader(data.shuffle(0, 100), 8)

    take(first := make(13), 5)
    with pytest.raises(StateMismatchError, match="strict=False"):
        take(resumed(make(7), saved(first)))


@pytest.mark.parametrize("workers", [0, 1])
def test_async_functions_share_one_loop(tmp_path, workers):
    loops = []

    async def note(row):
        loops.append(asyncio.get_running_loop())
        return {"same": loops[0] is loops[-1]}

    loader = StatefulDataLoader(recipe(write(tmp_path, [200])).map(note), 8, num_workers=workers)
    assert all(batch["same"].all() for batch in loader)


def pairs(rows):
    random.shuffle(rows)
    for first, second in zip(rows[::2], rows[1::2]):
        yield {"id": first["id"], "other": second["id"]}


def test_a_stage_of_ones_own(tmp_path):
    data = recipe(write(tmp_path, [200, 6, 60]), lanes=2)
    batches = take(StatefulDataLoader(data.apply(pairs, 40), 4))
    assert sorted(number for batch in batches for number in batch["id"] + batch["other"]) == list(range(266))
    assert_resumes(lambda: StatefulDataLoader(data.apply(pairs, 40), 4, num_workers=1), cuts=[1, 7, 30])
    loader = StatefulDataLoader(data.apply(lambda rows: rows[::-1], 40), 4)
    assert (
        [row for [(_, _, row)] in (loader.peek(), loader.provenance())[1]]
        == loader.peek()["id"].tolist()
        != [0, 1, 2, 3]
    )


@pytest.mark.ffmpeg
@pytest.mark.parametrize("collate_fn", [list, lambda rows: [{"id": row["id"], "audio": row["audio"]} for row in rows]])
def test_audio_comes_out_of_workers(tmp_path, collate_fn):
    def sound(number):
        with wave.open(buffer := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(random.Random(number).randbytes(800 + 2 * number))
        return {"id": number, "audio": {"bytes": buffer.getvalue(), "path": None}}

    source = stream(write(tmp_path, [11, 2], make=sound)).cast_column("audio", datasets.Audio(sampling_rate=16_000))
    loader = StatefulDataLoader(StatefulIterableDataset(source, lanes=2), 4, num_workers=2, collate_fn=collate_fn)
    heard = [
        {row["id"]: row["audio"]["array"].tolist() for row in rows} for rows in (source, chain.from_iterable(loader))
    ]
    assert heard[0] == heard[1]
