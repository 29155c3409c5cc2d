"""``loader.change`` takes effect at the next batch of the loop that is running."""

import os
from collections import Counter
from itertools import chain

import pytest
from support import ids, on_ranks, plain, prose, recipe, resumed, saved, take, write

from shardmark import StatefulDataLoader, StateMismatchError, mix

pytestmark = pytest.mark.filterwarnings("ignore:shardmark")
SIZES = [700, 40, 0, 310]
RAMP = {3: 6, 4: 7, 11: 16, 20: 5}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return recipe(write(tmp_path_factory.mktemp("data"), SIZES, group=25)).shuffle(0, 60)


def with_process(rows):
    return {"id": [row["id"] for row in rows], "process": os.getpid()}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["alone", "workers"])
def test_a_batch_size_ramp_gives_every_row_once_and_workers_collate(data, options):
    loader, batches, states = StatefulDataLoader(data, 4, collate_fn=with_process, **options), [], {}
    for step, batch in enumerate(loader, 1):
        batches.append(batch)
        if step in RAMP:
            assert loader.change(batch_size=RAMP[step]).max_repeated_rows == 0
        states[step] = saved(loader)
    assert [len(batch["id"]) for batch in batches[:22]] == [4] * 3 + [6] + [7] * 7 + [16] * 9 + [5] * 2
    assert sorted(number for batch in batches for number in batch["id"]) == list(range(1050))
    assert {batch["process"] == os.getpid() for batch in batches[:100]} == {not options}
    for step in (20, 21, 90):
        assert ids(resumed(StatefulDataLoader(data, 5), states[step])) == [
            number for batch in batches[step:] for number in batch["id"]
        ]


def test_changes_at_every_step_leave_no_lane_behind(tmp_path, as_if_large):
    loader = StatefulDataLoader(recipe(write(tmp_path, [1000] * 4, group=1000, make=prose), lanes=4), 2)
    files = Counter()
    for step, batch in zip(range(40), loader):
        files[int(batch["id"][0]) // 1000] += 1
        loader.change(batch_size=2 + step % 2)
    assert files == dict.fromkeys(range(4), 10)


def test_a_length_curriculum_loses_no_token(data):
    def packed(length):
        numbered = data.map(lambda row: {"input_ids": [row["id"] * 10 + 1 + i for i in range(1 + row["id"] % 7)]})
        return numbered.pack(length, eos_token_id=0, remainder="pad")

    loader, tokens, lengths, bound = StatefulDataLoader(packed(8), 2, lanes=2), Counter(), [], 0
    for step, batch in enumerate(loader, 1):
        tokens.update(batch["input_ids"][batch["input_ids"] > 0].tolist())
        lengths.append(batch["input_ids"].shape[1])
        if step in (20, 30):
            bound += loader.change(packed(step)).max_repeated_rows
    assert lengths[:31] == [8] * 20 + [20] * 10 + [30]
    assert sorted(tokens) == [number * 10 + 1 + i for number in range(1050) for i in range(1 + number % 7)]
    assert len({token // 10 for token, count in tokens.items() if count > 1}) <= min(bound, 2 * 2 * 66)


@pytest.mark.parametrize("then", [lambda data: data, lambda data: data.shuffle(1, 20)], ids=["last", "buffered"])
def test_weights_that_follow_the_loss_repeat_nothing_and_the_state_stays_small(tmp_path, then):
    first_ids = {"a": 0, "b": 5000}
    sources = {name: recipe(write(tmp_path / name, [900, 300], group=400, first=first_ids[name])) for name in "ab"}

    def mixed(share):
        return then(mix(sources, {"a": 1 - share, "b": share}))

    loader, got = StatefulDataLoader(mixed(0.01), 8, lanes=2), []
    for step, batch in zip(range(1, 121), loader):
        got += batch["id"].tolist()
        if step % 3 == 0:
            assert loader.change(mixed(step / 121)).max_repeated_rows == 0
    assert len(set(got)) == len(got)
    assert sum(number >= 5000 for number in got[:200]) < 40 and sum(number >= 5000 for number in got[-200:]) > 140
    assert len(saved(loader)["detail"]) < 2048 + 512 * 2 * 2
    assert take(resumed(StatefulDataLoader(mixed(120 / 121), 8), saved(loader)), 20) == take(loader, 20)


def test_ranks_change_together_and_any_ones_next_state_resumes(data):
    def run(rank):
        loader, got, state = StatefulDataLoader(data, 4, lanes=4, num_workers=1), [], None
        for step, batch in enumerate(loader, 1):
            got.append(batch["id"].tolist())
            if step == 9:
                loader.change(batch_size=6)
            if step == 17:
                bound = loader.change(data.filter(lambda row: row["id"] % 9), batch_size=3).max_repeated_rows
            if step == 18:
                state = saved(loader)
        return got, state, bound

    (left, _, bound), (right, state, _) = on_ranks(2, run)
    steps = [one + other for one, other in zip(left, right, strict=True)]
    assert list(map(len, steps[:19])) == [8] * 9 + [12] * 8 + [6] * 2
    counts = Counter(number for step in steps[:-1] for number in step) + Counter(set(steps[-1]))
    assert counts.keys() >= {number for number in range(1050) if number % 9}
    assert counts.total() - len(counts) <= bound == 0
    alone = resumed(StatefulDataLoader(data.filter(lambda row: row["id"] % 9), 6), state)
    assert [sorted(batch["id"]) for batch in take(alone, 40)] == list(map(sorted, steps[18:58]))


def test_ranks_that_change_at_different_steps_are_told(data):
    def run(rank):
        loader = StatefulDataLoader(data.repeat(None), 4)
        take(batches := iter(loader), 3 + rank)
        with pytest.raises(RuntimeError, match="at the same step"):
            loader.change(batch_size=8)
        return len(plain(next(batches))["id"])

    assert on_ranks(2, run) == [4, 4]


def test_ranks_without_a_group_change_only_what_needs_no_other_ranks_cursors(data):
    loaders = [StatefulDataLoader(data.repeat(None), 4, rank=rank, world_size=2) for rank in range(2)]
    got = [number for loader in loaders for number in ids(loader, 20)]
    for loader in loaders:
        with pytest.raises(ValueError, match="share no process group"):
            loader.change(data.shuffle(2, 9).repeat(None))
        loader.change(batch_size=8)
        got += ids(loader, 20)
    assert len(set(got)) == len(got) == 2 * 20 * 12


def test_a_change_that_is_refused_leaves_the_loop_as_it_was(data, tmp_path):
    loader = StatefulDataLoader(data, 4)
    got = ids(batches := iter(loader), 7)
    with pytest.raises(StateMismatchError, match="other data"):
        loader.change(recipe(write(tmp_path, [90])), batch_size=9)
    assert (loader.dataset, loader.batch_size) == (data, 4)
    assert got + ids(batches) == ids(StatefulDataLoader(data, 4))


def test_map_style_data_changes_its_batch_size():
    loader, got = StatefulDataLoader(range(103), 4, shuffle=True), []
    for step, batch in enumerate(loader):
        got.append(batch.tolist())
        if step == 2:
            loader.change(batch_size=10)
    assert list(map(len, got)) == [4] * 3 + [10] * 9 + [1]
    assert list(chain(*got)) == list(chain(*take(StatefulDataLoader(range(103), 4, shuffle=True))))
    with pytest.raises(TypeError, match="only replace a stream"):
        loader.change(range(9))
