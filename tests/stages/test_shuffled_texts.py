"""A large shuffle window gives out views of its texts. No sample, function or formatter may notice that."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Value
from support import PROSE, ids, joined, plain, resumed, saved, stream, take

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset
from shardmark.pipeline import windows


def table_of(numbers):
    texts = [f"é{number} {PROSE[number : number + number * 37 % 9000]}" for number in numbers]
    return pa.table(
        {
            "id": pa.array(numbers, pa.int32()),
            "text": texts,
            "raw": [text[: number % 20].encode() for number, text in zip(numbers, texts)],
            "score": pa.array([number / 10 for number in numbers], pa.float32()),
            "label": ["no" if number % 3 else "yes" for number in numbers],
            "note": [None if number == 700 else str(number) for number in numbers],
        }
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for name, numbers in ("a", range(900)), ("b", range(900, 930)), ("c", range(930, 1300)):
        pq.write_table(table_of(list(numbers)), folder / f"{name}.parquet", row_group_size=130)
    return stream(folder)


def type_of_text(table):
    return table.append_column("type", pa.array([str(table["text"].type)] * len(table)))


STEPS = {  # and whether views are of use there
    "nothing": (lambda rows: rows, True),
    "columns": (lambda rows: rows.rename_column("text", "words").remove_columns("raw"), True),
    "repeat": (lambda rows: rows.repeat(2), True),
    "cast": (lambda rows: rows.cast_column("note", Value("int64")).cast_column("score", Value("string")), None),
    "classes": (lambda rows: rows.cast_column("label", ClassLabel(names=["no", "yes"])), None),
    "numpy": (lambda rows: rows.remove_columns(["raw", "note"]).with_format("numpy"), False),
    "arrow": (lambda rows: rows.with_format("arrow").map(type_of_text, batched=True).with_format(None), False),
}


@pytest.mark.parametrize("window", [50, 400])
@pytest.mark.parametrize("name", STEPS)
def test_the_samples_are_those_of_datasets_and_resume(source, monkeypatch, name, window):
    def loader(**options):
        data = StatefulIterableDataset(then(source.shuffle(seed=1, buffer_size=window)), lanes=1)
        return StatefulDataLoader(data, 7, collate_fn=list, **options)

    def by_id(rows):
        return sorted(plain(rows), key=lambda row: row["id"])

    (then, has_views), viewed = STEPS[name], []
    monkeypatch.setattr(windows, "with_views", lambda table, make=windows.with_views: viewed.append(1) or make(table))
    whole, first = take(loader()), loader()
    assert by_id(joined(whole)) == by_id(list(then(source)))
    assert has_views is None or bool(viewed) == (has_views and window == 400)
    assert take(first, 41) + take(resumed(loader(num_workers=1), saved(first))) == whole


def test_batches_come_straight_from_the_views(source):
    data = StatefulIterableDataset(source.remove_columns("note"), lanes=1).shuffle(1, 400)
    expected = table_of(list(range(1300))).drop_columns("note")
    for batch in StatefulDataLoader(data, 32):
        assert plain(batch) == expected.take(batch["id"].tolist()).to_pydict()


@pytest.mark.parametrize(("window", "is_kept"), [(1500, True), (2500, False)])  # of 7 MB and of 11 MB
def test_a_large_window_is_gone_before_the_next_fills(tmp_path, monkeypatch, window, is_kept):
    def take_and_measure(self, size, take=windows.Windows.take):
        rows = take(self, size)  # the second time, the reader ends and drops its own pieces
        held.append(pa.total_allocated_bytes() - before)
        return rows

    table = table_of(list(range(window))).drop_columns("note")
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=130, compression="none")
    loader = StatefulDataLoader(StatefulIterableDataset(stream(tmp_path), lanes=1).shuffle(1, window), 7)
    held, before = [], pa.total_allocated_bytes()
    monkeypatch.setattr(windows.Windows, "take", take_and_measure)
    assert sorted(ids(loader)) == list(range(window))
    assert (held[1] > table.nbytes / 2) == is_kept


def test_a_text_that_is_no_utf_8_is_named(tmp_path):
    texts = [b"%d" % number * 2000 + b"\xff" * (number == 321) for number in range(500)]
    table = pa.table({"id": range(500), "text": pa.array(texts).view(pa.string())})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=130, write_statistics=False)
    with pytest.raises(DataError, match=r"a\.parquet, row 321"):
        ids(StatefulDataLoader(StatefulIterableDataset(stream(tmp_path), lanes=1).shuffle(1, 400), 7))
