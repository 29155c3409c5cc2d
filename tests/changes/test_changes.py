"""A run goes on under another recipe: no row that was to come is lost, and repeats stay within the report.

tests/model draws such changes at random. These are the cases that have a tighter bound or a message of their own.
"""

from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed as dist
from support import ids, on_ranks, recipe, resumed, saved, stream, take, write

from shardmark import DataError, StatefulDataLoader, StatefulIterableDataset, StateMismatchError, mix

SIZES = [700, 40, 0, 310, 800]
ALL = set(range(sum(SIZES)))
FIRST_IDS = {f"part-{number:03d}": sum(SIZES[:number]) for number in range(len(SIZES))}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {kind: write(tmp_path_factory.mktemp("data"), SIZES, kind, 25) for kind in ("parquet", "jsonl", "jsonl.gz")}
    return found | {"other": write(tmp_path_factory.mktemp("other"), [5000], first=100_000)}


@pytest.fixture(scope="module")
def streams(folders):
    return {kind: stream(folder) for kind, folder in folders.items()}


def rows_of(loader, steps=None):
    """The ids of the rows that went into the batches, by provenance."""
    origins = (origin for _ in islice(loader, steps) for sample in loader.provenance() for origin in sample)
    return [FIRST_IDS[Path(file).name[:8]] + row for _, file, row in origins if "other" not in file]


def count_repeats(head, tail):
    return len(set(head) & set(tail))


def word_ids(text):
    return [len(word) for word in text.split()]


def byte_ids(text):
    return list(text.encode()[:11])


FILTERS = {"none": None, "thirds": lambda row: row["id"] % 3, "fifths": lambda row: row["id"] % 5}
TOPS = {
    "rows": lambda data: data,
    "map": lambda data: data.map(lambda row: {"n": 1}),
    "batched": lambda data: data.map(lambda batch: batch, batched=True, batch_size=20),
    "pack 16": lambda data: data.tokenize(word_ids).pack(16, eos_token_id=0, remainder="pad"),
    "pack 40": lambda data: data.tokenize(word_ids).pack(40, eos_token_id=0, remainder="pad"),
    "bytes": lambda data: data.tokenize(byte_ids).pack(16, eos_token_id=0, remainder="pad"),
    "whole": lambda data: data.tokenize(word_ids).pack(32, "whole", eos_token_id=0, window=4),
    "by length": lambda data: data.tokenize(word_ids).batch_by_length(64, window=50),
}


def build(streams, kind, lanes, buffer=None, keep="none", filter_first=False, top="rows", exclude=(), mixed="no"):
    """Every source makes one pass, so that an epoch ends."""
    data = StatefulIterableDataset(streams[kind], lanes=lanes, exclude=exclude)
    data = data.filter(FILTERS[keep]) if filter_first else data
    data = data.shuffle(3, buffer) if buffer else data
    data = data if filter_first else data.filter(FILTERS[keep])
    if mixed == "no":
        return TOPS[top](data)
    inner, outer = (TOPS["rows"], TOPS[top]) if mixed == "first" else (TOPS[top], TOPS["rows"])
    other = inner(StatefulIterableDataset(streams["other"]).take(200))
    return outer(mix({"main": inner(data), "more": other}, {"main": 3, "more": 1}, max_passes={"main": 1, "more": 1}))


def loader_of(data, batch_size=4, **options):
    return StatefulDataLoader(data, batch_size, collate_fn=list, **options)


def wanted(options):
    keep = FILTERS[options.get("keep", "none")] or bool
    excluded = range(740, 1050) if options.get("exclude") else ()
    return {number for number in ALL if keep({"id": number}) and number not in excluded}


@pytest.mark.parametrize("lanes", [None, 1, 4])
@pytest.mark.parametrize(
    ("old", "new", "buffered"),
    [
        ({}, {"top": "map"}, 0),
        ({"buffer": 60}, {"keep": "thirds"}, 0),
        ({"buffer": 60, "top": "map"}, {"top": "rows"}, 0),
        ({"buffer": 60}, {"top": "pack 16"}, 0),
        ({"buffer": 60}, {"mixed": "first"}, 0),
        ({"buffer": 60, "keep": "thirds"}, {"mixed": "last"}, 0),
        ({}, {"exclude": ["part-003.parquet"]}, 0),
        ({}, {"buffer": 60}, 0),
        ({"buffer": 60}, {"buffer": 7}, 60),
        ({"buffer": 60}, {"exclude": ["part-003.parquet"]}, 60 + 32),
        ({"buffer": 60, "keep": "thirds"}, {"keep": "none"}, 32),
        # pack holds a group of 64 documents, and those of the sequence that it has begun.
        ({"buffer": 600, "top": "pack 16"}, {"top": "pack 40"}, 64 + 2),
        ({"buffer": 600, "top": "pack 16"}, {"top": "bytes"}, 64 + 2),
        ({"buffer": 600, "top": "pack 16"}, {"top": "whole"}, 64 + 2),
        ({"buffer": 600, "mixed": "last"}, {"mixed": "no"}, 64),
    ],
)
def test_no_more_comes_again_than_the_changed_stages_had_buffered(streams, lanes, old, new, buffered):
    first, second = (loader_of(build(streams, "parquet", lanes, **options)) for options in (old, old | new))
    head = rows_of(first, 61)
    report = second.load_state_dict(saved(first), strict=False)
    tail = rows_of(second)
    assert wanted(old) & wanted(old | new) <= {*head, *tail}
    assert count_repeats(head, tail) <= min(report.max_repeated_rows, buffered * (lanes or 8))
    assert report.changes
    with pytest.raises(StateMismatchError, match="strict=False"):
        resumed(loader_of(build(streams, "parquet", lanes, **old | new)), saved(first))


@pytest.mark.parametrize("top", ["rows", "pack 16", "whole"])
@pytest.mark.parametrize("filter_first", [False, True])
@pytest.mark.parametrize("lanes", [None, 2])
def test_an_edited_filter_raises_or_is_exact(streams, top, filter_first, lanes):
    def loader(keep):
        return loader_of(build(streams, "parquet", lanes, 60, keep, filter_first, top))

    raised = 0
    for steps in (9, 37, 50):
        head = rows_of(first := loader("thirds"), steps)
        try:
            tail = rows_of(resumed(loader("fifths"), saved(first)))
            assert wanted({"keep": "thirds"}) & wanted({"keep": "fifths"}) <= {*head, *tail}
            assert count_repeats(head, tail) <= (top != "rows") * (lanes or 8)  # a document that goes on
        except StateMismatchError as error:
            assert "strict=False" in str(error)
            raised += 1
        report = (changed := loader("fifths")).load_state_dict(saved(first), strict=False)
        tail = rows_of(changed)
        assert wanted({"keep": "thirds"}) & wanted({"keep": "fifths"}) <= {*head, *tail}
        assert count_repeats(head, tail) <= report.max_repeated_rows
    assert raised


def test_a_function_that_cuts_its_batches_into_other_rows_is_noticed(streams):
    """All rows that it makes of a batch have the same origins, so only their number can tell."""

    def loader(size):
        def cut(batch):
            tokens = [number * 10 + place for number in batch["id"] for place in range(10)]
            return {"tokens": [tokens[start : start + size] for start in range(0, len(tokens), size)]}

        data = build(streams, "parquet", 2).map(cut, batched=True, batch_size=100, remove_columns=["id", "text"])
        return loader_of(data)

    def tokens(loader, steps=None):
        return [token for batch in take(loader, steps) for sample in batch for token in sample["tokens"]]

    head = tokens(first := loader(50), 13)
    with pytest.raises(StateMismatchError, match="edited"):
        take(resumed(loader(100), saved(first)))
    report = (second := loader(100)).load_state_dict(saved(first), strict=False)
    tail = tokens(second)
    assert {*head, *tail} == set(range(10 * len(ALL)))
    assert count_repeats(head, tail) <= 10 * min(report.max_repeated_rows, 2 * 100)


def test_the_bound_holds_with_a_batched_map_before_pack(streams):
    def loader(seq_len):
        data = build(streams, "parquet", 3, 60).map(lambda batch: batch, batched=True, batch_size=200)
        return loader_of(data.tokenize(word_ids).pack(seq_len, eos_token_id=0, remainder="pad"))

    head = rows_of(first := loader(4), 50)
    report = (second := loader(40)).load_state_dict(saved(first), strict=False)
    tail = rows_of(second)
    assert {*head, *tail} == ALL and 12 < count_repeats(head, tail) <= report.max_repeated_rows


def test_the_bound_holds_for_rows_of_a_batch_that_is_not_counted_yet(streams):
    """A batch's rows are counted with its first output, which a shuffle may give out last."""

    def halves(batch):
        return {"ids": [batch["id"][:20], batch["id"][20:]]}

    data = build(streams, "parquet", 1)
    halved = data.map(halves, batched=True, batch_size=40, remove_columns=["id", "text"])
    for seed in range(4):
        [[sample]] = take(first := loader_of(halved.shuffle(seed, 9), 1), 1)
        assert loader_of(data).load_state_dict(saved(first), strict=False).max_repeated_rows >= len(sample["ids"])


def test_later_passes_after_another_buffer_size_are_as_in_a_fresh_run(tmp_path):
    data = recipe(write(tmp_path, [170, 30]))
    head = ids(first := StatefulDataLoader(data.shuffle(0, 50).repeat(None), 4), 20)
    (second := StatefulDataLoader(data.shuffle().repeat(None), 4)).load_state_dict(saved(first), strict=False)
    tail = ids(second, 100)
    assert max(Counter(tail).values()) <= 3 and set(head + tail[:200]) == set(range(200))


def test_strict_false_is_exact_on_ranks_if_nothing_has_changed(streams):
    def leg(state, steps):
        def run(rank):
            data = build(streams, "parquet", None, 60, "thirds").map(lambda row: {"n": 1})
            loader = loader_of(TOPS["pack 16"](data), strict=False)
            report = state and loader.load_state_dict(state)
            return take(loader, steps), saved(loader), report

        return run

    unbroken, first = on_ranks(2, leg(None, 50)), on_ranks(2, leg(None, 21))
    for rank, (tail, _, report) in enumerate(on_ranks(2, leg(first[1][1], 29))):
        assert first[rank][0] + tail == unbroken[rank][0]
        assert (report.changes, report.max_repeated_rows) == ((), 0)


@pytest.mark.parametrize("batch_size", [4, 3], ids=["whole runs", "parts of runs"])
def test_an_edit_is_noticed_in_the_very_last_sample_of_any_rank(tmp_path, batch_size):
    """If the filter now drops that sample, a resume that only counts samples passes over one that never came."""
    folder = write(tmp_path, [300, 50, 200, 90])

    def loader(blocked=None, size=batch_size):
        return StatefulDataLoader(recipe(folder, lanes=4).shuffle(0, 20).filter(lambda row: row["id"] != blocked), size)

    def train(rank):
        first = loader(size=4)
        head = ids(first, 2)
        dist.barrier()
        running = iter(second := resumed(loader(), saved(first)))  # a loop that is left shares its cursors anyway
        head += ids(running, 3)
        dist.barrier()  # as the gradients' all-reduce is
        state = saved(second)
        dist.barrier()
        return head, state

    (own, state), (others, _) = on_ranks(2, train)
    for blocked in own[-1], others[-1]:
        with pytest.raises(StateMismatchError, match="edited"):
            take(resumed(loader(blocked), state))
        (edited := loader(blocked)).load_state_dict(state, strict=False)
        assert {*own, *others, *ids(edited)} == set(range(640))


def test_the_loaders_strict_is_the_default_of_each_load_and_the_report_is_logged(streams, caplog):
    take(first := loader_of(build(streams, "parquet", 4, 60)), 9)
    lenient = loader_of(build(streams, "parquet", 4, 7), strict=False)
    with pytest.raises(StateMismatchError):
        lenient.load_state_dict(saved(first), strict=True)
    assert str(lenient.load_state_dict(saved(first))) in caplog.text and "buffer_size=7" in caplog.text


def test_an_unchanged_filter_repeats_nothing_and_later_edits_still_raise(streams):
    def loader(keep, top):
        return loader_of(build(streams, "parquet", 2, 60, keep, True, top))

    head = rows_of(first := loader("thirds", "rows"), 37)
    (second := loader("thirds", "map")).load_state_dict(saved(first), strict=False)
    head += rows_of(second, 40)
    assert sorted(head + rows_of(resumed(loader("thirds", "map"), saved(second)))) == sorted(wanted({"keep": "thirds"}))
    with pytest.raises(StateMismatchError, match="edited"):
        take(resumed(loader("fifths", "map"), saved(second)))


def test_an_endless_stream_joins_a_mixture_and_leaves_it(streams):
    web = StatefulIterableDataset(streams["parquet"], lanes=4).shuffle(0, 50)
    head = ids(first := StatefulDataLoader(web.repeat(None), 4), 600)  # into the second pass
    unbroken = ids(first := resumed(StatefulDataLoader(web.repeat(None), 4), state := saved(first)), 400)
    mixed = StatefulDataLoader(mix({"more": streams["other"], "web": web}, {"more": 1, "web": 1}), 4)
    assert mixed.load_state_dict(state, strict=False).max_repeated_rows == 0
    middle = ids(mixed, 200)
    assert 390 <= sum(number >= 100_000 for number in middle) <= 410
    assert mixed.stats()["rows/web"] == len(head) + sum(number < 100_000 for number in middle)
    (alone := StatefulDataLoader(web.repeat(None), 4)).load_state_dict(saved(mixed), strict=False)
    went_on = [number for number in middle if number < 100_000] + ids(alone, 400)
    assert not Counter(unbroken) - Counter(went_on)
    assert not Counter(went_on[:1000]) - Counter(unbroken)


def test_excluding_a_file_moves_no_other_row_to_another_lane(streams):
    def lanes(**options):
        data = [StatefulIterableDataset(streams["parquet"], lanes=4, rank=n, world_size=4, **options) for n in range(4)]
        return [[row["id"] for row in each] for each in data]

    assert lanes(exclude="part-000.parquet") == [[number for number in lane if number >= 700] for lane in lanes()]
    with pytest.raises(ValueError, match="part-9"):
        lanes(exclude=["part-9*"])


def test_a_bad_file_is_dropped_in_mid_run(tmp_path):
    write(tmp_path, SIZES, "jsonl.gz")
    (bad := tmp_path / "part-004.jsonl.gz").write_bytes(bad.read_bytes()[:-20])
    failing, got = StatefulDataLoader(recipe(tmp_path, lanes=1), 4), []
    with pytest.raises(DataError, match="part-004"):
        for batch in failing:
            got += batch["id"].tolist()
    (mended := StatefulDataLoader(recipe(tmp_path, exclude=[str(bad)]), 4)).load_state_dict(
        saved(failing), strict=False
    )
    assert [number for number in got + ids(mended) if number < 1050] == list(range(1050))
    assert sorted(ids(mended)) == list(range(1050))


@pytest.mark.parametrize("new", [{"top": "pack 40"}, {"keep": "fifths"}, {"mixed": "first"}])
def test_any_one_ranks_state_changes_and_then_resumes(streams, new):
    old = {"buffer": 60, "keep": "thirds", "top": "pack 16"}

    def leg(options, state, steps, strict=True):
        def run(rank):
            loader = loader_of(build(streams, "parquet", 6, **options), 2, num_workers=1)
            report = state and loader.load_state_dict(state, strict=strict)
            return rows_of(loader, steps), saved(loader), report

        return run

    first = on_ranks(3, leg(old, None, 23))
    second = on_ranks(2, leg(old | new, first[1][1], 1, strict=False))
    unbroken = on_ranks(2, leg(old | new, first[1][1], None, strict=False))
    third = on_ranks(3, leg(old | new, second[1][1], None))
    head, tail = ({number for rows, *_ in results for number in rows} for results in (first, second + third))
    assert tail == {number for rows, *_ in unbroken for number in rows}
    assert wanted(old) & wanted(old | new) <= head | tail
    assert count_repeats(head, tail) <= second[0][2].max_repeated_rows


def test_what_cannot_change_says_why(streams):
    take(first := loader_of(build(streams, "parquet", 4, 60)), 9)
    for data, reason in [
        (build(streams, "parquet", 4, 60).take(900), "counts rows through the stages below it"),
        (build(streams, "jsonl", 4, 60), "a source must keep its files"),
        (mix({"more": streams["other"]}, {"more": 1}), "no source in common"),
    ]:
        with pytest.raises(StateMismatchError, match=reason):
            loader_of(data).load_state_dict(saved(first), strict=False)
    (changed := loader_of(build(streams, "parquet", 4, 7))).load_state_dict(saved(first), strict=False)
    with pytest.raises(ValueError, match="run changed at sample 36"):
        changed.seek(3)
    changed.seek(20)
    take(changed)
    (fresh := loader_of(build(streams, "parquet", 4, 7))).set_epoch(1)
    assert take(changed) == take(fresh)
