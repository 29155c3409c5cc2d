"""States of order 1, and those of format 2 that were changed or faulty, go on in today's order and lose no row.

The release that saved each state has itself recorded which rows it had delivered, and which were still to come.
"""

import itertools
import json
import os
import re
import warnings
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from record import recorded, recorded_rows
from recorded_cases import CASES, Sources, buffered, make_loader, mixture
from rows_to_come import open_at, parse_rows, rows_of_step, rows_still_to_come
from seeded_files import Corpus
from support import plain, resumed, saved
from torch.utils.data import DataLoader, IterableDataset

from shardmark import StatefulDataLoader, StatefulIterableDataset

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")

WARNING = re.compile(r"an order that this release no longer runs.* at most ([\d,]+) come again")
SHORTEST_ROW = 7  # in tokens
ROWS_LEFT_TO_CHANCE = {
    "drop_last": 23,  # less than a global batch
    "drop_last_batch": 44,
    "batched map": 10,  # a last batch that is too short for a chunk
}
"""Any run of these cases leaves out up to so many rows at its end, and which ones depends on the order."""
RANDOM_SUBSETS = ("map and filter", "apply")
STOP_AT_FIRST = ("interleave in turn", "interleave first")
AT_EVERY_CUT = {
    *("1-parquet", "1-jsonl unshuffled", "1-csv on 12 lanes", "1-generator", "1-interleave all", "1-skipped lines"),
    *("1-alone on a rank", "2-changed length", "2-large skip", "2-batches under a shuffle", "2-repeat in a mixture"),
}
"""The others are tested at one cut, unless SHARDMARK_EVERY_CUT is set."""
RESUMED = [
    *("1-parquet", "1-jsonl", "1-jsonl unshuffled", "1-csv on 12 lanes", "1-lopsided.parquet on 12 lanes", "1-pack"),
    *("1-generator", "1-in memory", "1-take after shuffle", "1-mix buffered", "1-alone on a rank", "2-changed files"),
    *("2-large skip", "2-batches under a shuffle", "2-indices after a filter"),
]


class Cut(NamedTuple):
    state: dict
    delivered: set
    to_come: set


class Recording:
    def __init__(self, folder, entry, runs):
        self.name, self.is_endless = entry["case"], entry["is endless"]
        self.id = f"{folder.name[-1]}-{self.name}" + " in order 1" * bool(entry["options"])
        self.case = CASES[self.name]
        self._cuts = entry["cuts"]
        self._runs = runs

    def cuts(self):
        is_thorough = self.id in AT_EVERY_CUT or os.environ.get("SHARDMARK_EVERY_CUT")
        return list(map(self._cut, self._cuts)) if is_thorough else [self.late_cut()]

    def late_cut(self):
        """About three quarters through the first epoch."""
        return self._cut(list(self._cuts)[2])

    def _cut(self, step):
        cut = self._cuts[step]
        state = cut.get("state") or self._runs[self.name]["cuts"][step][0]
        return Cut(state, parse_rows(cut["delivered"]), parse_rows(cut["to come"]))


RECORDINGS = {
    each.id: each
    for folder in sorted(Path(__file__).parent.glob("format-*"))
    for runs in [recorded(folder)]
    for each in (Recording(folder, entry, runs) for entry in recorded_rows(folder))
}


def each_of(names):
    marks = {name: [pytest.mark.newest] * RECORDINGS[name].case.newest for name in names}
    return pytest.mark.parametrize("recording", [pytest.param(RECORDINGS[n], id=n, marks=marks[n]) for n in names])


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    return Sources(Corpus(tmp_path_factory.mktemp("migrated")))


def loaded(open_loader):
    """The loader, and the bounds that the warnings of its loading name."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = open_loader()
    found = filter(None, (WARNING.search(str(each.message)) for each in caught))
    return loader, [int(each[1].replace(",", "")) for each in found]


def batches(loader, count):
    return list(map(plain, itertools.islice(loader, count)))


def held_out_today(loader):
    validation = StatefulDataLoader(StatefulIterableDataset(loader.dataset._node.parent).take(200), 200)
    return set(rows_of_step(validation, validation.peek()))


def assert_none_is_lost(recording, cut, loader, rows):
    lost = cut.to_come - set(rows)
    if recording.name == "interleave all":  # how far an input gets when it has started again is left to chance
        lost = {row for row in lost if not row.passes}
    if recording.name == "reweighted buffered":  # this source has weight 0, so its buffered rows wait in it
        lost = {row for row in lost if row.folder != "jsonl.gz"}

    if recording.name == "large take":  # all of the new holdout comes in place of the rest of the old
        assert len(set(rows)) == 1000
    elif recording.name == "large skip":  # the new holdout takes the place of the old
        assert lost <= held_out_today(loader)
    elif recording.name in RANDOM_SUBSETS:  # the rows are drawn anew, so only their number can be compared
        assert len(rows) >= 0.8 * len(cut.to_come)
    elif recording.name in STOP_AT_FIRST:  # only the input that stops it comes to its end
        assert len({row.folder for row in lost}) <= 1
    elif "pack(" in cut.state["detail"]:  # it drops a last sequence that is too short
        assert len(lost) * SHORTEST_ROW <= loader.stats()["dropped_tokens"], sorted(lost)
    else:
        assert len(lost) <= ROWS_LEFT_TO_CHANCE.get(recording.name, 0), sorted(lost)


def count_repeats(recording, cut, rows):
    """A row that had been delivered in part was still to come. An input that starts again repeats its rows anyway."""
    repeats = set(rows) & cut.delivered - cut.to_come
    return sum(not row.passes or recording.name != "interleave all" for row in repeats)


@each_of(RECORDINGS)
def test_no_row_is_lost_and_no_more_come_again_than_the_warning_says(sources, recording):
    for cut in recording.cuts():
        loader, bounds = loaded(lambda cut=cut: open_at(recording.case, sources, cut.state))
        rows = rows_still_to_come(loader, cut.delivered, recording.is_endless)
        has_left_its_change_behind = re.search('"order":2.*"new_start":null', cut.state["detail"])
        assert len(bounds) == (0 if has_left_its_change_behind and recording.name.startswith("changed ") else 1)
        bound = sum(bounds)
        assert_none_is_lost(recording, cut, loader, rows)
        assert count_repeats(recording, cut, rows) <= bound
        if not re.search(r"pack\(|map\(batch", cut.state["detail"]):  # where a row may go into several samples
            assert max(Counter(rows).values(), default=1) == 1


@each_of(["2-large skip", "2-large take", "2-with_indices"])
def test_a_warning_says_whether_the_holdout_is_now_another(sources, recording):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        open_at(recording.case, sources, recording.late_cut().state)
    assert any("the holdout is now another" in str(each.message) for each in caught) == ("large" in recording.name)


def test_indices_and_neighbours_are_right_from_the_migration_on(sources):
    numbered = RECORDINGS["2-with_indices"]
    rows = [row for batch in open_at(numbered.case, sources, numbered.late_cut().state) for row in batch]
    assert rows and all(row["index"] == row["id"] for row in rows)

    def add_previous(batch):
        return {"previous": [None, *batch["id"][:-1]]}

    data = sources().map(add_previous, batched=True, batch_size=20).shuffle(0, 40)
    state = RECORDINGS["2-batches under a shuffle"].cuts()[0].state
    rows = [row for batch in resumed(StatefulDataLoader(data, 16, collate_fn=list), state) for row in batch]
    assert sum(row["previous"] in (None, row["id"] - 1) for row in rows) > 0.95 * len(rows)


@each_of(RESUMED)
def test_a_migrated_state_resumes_exactly_and_is_not_migrated_again(sources, recording):
    loader = open_at(recording.case, sources, recording.late_cut().state)
    running = iter(loader)
    batches(running, 2)
    twin, bounds = loaded(lambda: open_at(recording.case, sources, saved(loader)))
    assert not bounds
    assert batches(twin, 6) == batches(running, 6)


@each_of(["1-parquet", "1-pack", "1-in memory", "1-take after shuffle", "2-csv in order 1", "2-changed length"])
def test_the_next_epoch_is_todays(sources, recording):
    loader = open_at(recording.case, sources, recording.late_cut().state)
    list(loader)
    fresh = make_loader(recording.case, recording.case.build(sources), rank=0)
    fresh.set_epoch(1)
    assert batches(loader, 10) == batches(fresh, 10)


def test_rows_that_wait_in_a_source_of_weight_0_come_when_it_has_weight_again(sources):
    recording = RECORDINGS["1-reweighted buffered"]
    cut = recording.late_cut()
    migrated = saved(open_at(recording.case, sources, cut.state))
    loader = StatefulDataLoader(mixture(sources, {"a": 1, "b": 4, "c": 1}, buffered), 16, collate_fn=list)
    rows = rows_still_to_come(resumed(loader, migrated), cut.delivered, is_endless=True)
    assert cut.to_come <= set(rows)


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz", "csv"])
def test_lanes_and_stages_can_change_at_the_migration_and_again_after_it(sources, kind):
    cut = RECORDINGS[f"1-{kind}"].late_cut()
    first = StatefulDataLoader(sources(kind, lanes=5).shuffle(2, 9), 16, collate_fn=list)
    report = first.load_state_dict(cut.state, strict=False)
    rows = [row for batch in itertools.islice(first, 7) for row in rows_of_step(first, batch)]
    second = StatefulDataLoader(sources(kind, lanes=2), 16, collate_fn=list)
    later_report = second.load_state_dict(saved(first), strict=False)
    rows += rows_still_to_come(second, cut.delivered, is_endless=False)
    assert cut.to_come <= set(rows)
    assert len(rows) - len(cut.to_come) <= report.max_repeated_rows + later_report.max_repeated_rows


def test_workers_give_the_same_batches_of_a_migrated_state(sources):
    recording = RECORDINGS["1-parquet"]
    state = recording.late_cut().state
    loader = StatefulDataLoader(recording.case.build(sources), 16, collate_fn=list, num_workers=2)
    assert batches(resumed(loader, state), 99) == batches(open_at(recording.case, sources, state), 99)


def moved_to_start(state, epoch):
    start = {"epoch": epoch, "position": 0}
    body = json.dumps(json.loads(state["detail"][8:]) | start | {"step": 0, "known": 0, "cursors": {}, "ends": {}})
    return state | start | {"detail": f"{zlib.crc32(body.encode()):08x}{body}"}


def test_a_worker_that_had_delivered_nothing_reads_its_old_share(sources):
    """The other parts go on with the rest of their old shares, so any other share would leave rows out."""
    recording = RECORDINGS["1-alone on a rank"]
    cut = recording.late_cut()

    def rest_from(state):
        class InWorker(IterableDataset):
            def __iter__(self):
                return (row["id"] for row in open_at(recording.case, sources, state))

        return set(DataLoader(InWorker(), None, num_workers=1))

    whole_share = rest_from(moved_to_start(cut.state, epoch=0))
    assert len(whole_share) == len(cut.delivered | cut.to_come)
    assert rest_from(cut.state) <= whole_share


def test_a_state_at_the_start_of_an_epoch_starts_that_epoch_in_todays_order(sources):
    recording = RECORDINGS["1-in memory"]
    state = moved_to_start(recording.late_cut().state, epoch=3)
    loader, bounds = loaded(lambda: open_at(recording.case, sources, state))
    fresh = make_loader(recording.case, recording.case.build(sources), rank=0)
    fresh.set_epoch(3)
    assert not bounds
    assert batches(loader, 10) == batches(fresh, 10)
