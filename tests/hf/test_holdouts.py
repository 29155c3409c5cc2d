"""``skip``, ``take`` and ``add_column`` deep in a chain: datasets' own rows, without running the chain in each lane."""

import warnings
from itertools import islice

import pytest
from datasets import concatenate_datasets, interleave_datasets
from datasets.iterable_dataset import BufferShuffledExamplesIterable
from support import Tally, ids, resumed, row, save, saved, stream, write

from shardmark import StatefulDataLoader, StatefulIterableDataset, StateMismatchError
from shardmark.testing import assert_resumes

SIZES = [900, 40, 1500, 333]


def run(data, **options):
    """The ids of an epoch, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = ids(StatefulDataLoader(data, 16, **options))
    return got, " ".join(str(each.message) for each in caught if "shardmark" in str(each.message))


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((kind, "both") for kind in ("parquet", "jsonl", "jsonl.gz", "csv")),
        ("parquet", "shuffled"),
        ("jsonl.gz", "concatenated"),
    ],
)
def test_a_holdout_is_that_of_datasets_and_stays_apart(tmp_path, kind, how):
    calls = Tally()
    source = stream(write(tmp_path / "a", SIZES, kind, group=200))
    if how != "shuffled":
        source = concatenate_datasets([stream(write(tmp_path / "b", [70, 130], kind, first=5000)), source])
    source = source.map(calls)
    if how != "concatenated":
        source = source.shuffle(seed=3, buffer_size=150)
    held_out, rest = ([each["id"] for each in part] for part in (source.take(400), source.skip(400)))
    calls.read()
    for part, expected in [(source.take(400), held_out), (source.skip(400), rest)]:
        got, told = run(part, num_workers=2)
        assert (sorted(got), calls.read(), told) == (sorted(expected), len(expected), "")
        other = StatefulIterableDataset(part, lanes=3)
        other.set_epoch(5)
        assert sorted(each["id"] for each in other) == sorted(expected)
        calls.read()
    assert not set(held_out) & set(rest)


def test_a_holdout_that_datasets_picks_differently_at_a_resume_is_refused(tmp_path, monkeypatch):
    def make():
        return StatefulDataLoader(stream(tmp_path).shuffle(seed=0, buffer_size=90).skip(50), 16)

    write(tmp_path, SIZES)
    ids(first := make(), 9)
    assert ids(resumed(make(), saved(first)), 1)
    for name in ("__iter__", "_iter_arrow"):  # as a release that shuffles in another way
        method = getattr(BufferShuffledExamplesIterable, name)
        monkeypatch.setattr(
            BufferShuffledExamplesIterable, name, lambda self, method=method: islice(method(self), 1, None)
        )
    with pytest.raises(StateMismatchError, match="picks other rows"):
        ids(resumed(make(), saved(first)))


def test_holdouts_of_holdouts_in_a_file_with_blank_lines_and_many_pieces(tmp_path):
    path = save(tmp_path / "a.jsonl", [row(i) | {"text": "x" * 900} for i in range(7000)])
    path.write_text(path.read_text().replace("}\n", "}\n\n", 3000))
    middle = stream(tmp_path).skip(5).shuffle(seed=0, buffer_size=3000).skip(1000).take(2500)
    assert sorted(run(middle)[0]) == sorted(each["id"] for each in middle)
    assert_resumes(lambda: StatefulDataLoader(middle, 100), cuts=[7])


@pytest.mark.parametrize(
    ("cause", "chain"),
    [
        ("add_column", lambda s: s.add_column("n", list(range(9999)))),
        ("skip(70)", lambda s: s.map(dict, batched=True, batch_size=50).skip(70)),
        ("take(3000)", lambda s: s.repeat(None).take(3000)),
        ("skip(70)", lambda s: interleave_datasets([s, s.skip(2000)]).skip(70)),
        ("skip(70)", lambda s: s.filter(lambda each: each["id"] % 3).shuffle(seed=0, buffer_size=50).skip(70)),
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_any_other_chain_runs_once_in_a_process_and_says_so(tmp_path, cause, chain, workers):
    calls = Tally()
    chained = chain(stream(write(tmp_path, SIZES)).map(lambda each: calls(each)))  # datasets copies other callables
    calls.read()
    expected, their_calls = sorted(each["id"] for each in chained), calls.read()
    got, told = run(chained, num_workers=workers)
    assert sorted(got) == expected
    assert calls.read() <= 1.05 * their_calls * max(1, workers)
    assert f"{cause} needs its input in one piece" in told
    assert f"(1 is none): {max(1.0, workers):.1f}" in StatefulDataLoader(chained, num_workers=workers).explain()
