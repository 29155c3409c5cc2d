"""A state that does not belong is refused, with what differs, and leaves the loader as it was."""

import copy
import json
import os
import shutil

import pytest
from support import ids, recipe, resumed, row, save, saved, stream, take, write

from shardmark import StatefulDataLoader, StateMismatchError, merge_states, mix
from shardmark.checkpoint.encoding import MAX_STATE_BYTES, dump_state, parse_state
from shardmark.checkpoint.plan import Plan
from shardmark.checkpoint.state import State


def make(folder, seed=0, lanes=None, **options):
    return StatefulDataLoader(recipe(folder, lanes=lanes).shuffle(seed, 10), 4, **options)


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "data", [40, 40, 40])


@pytest.fixture
def midway(folder):
    loader = make(folder)
    take(loader, 11)
    return saved(loader)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: None, "not a shardmark state"),
        (lambda s: {"_num_yielded": 3}, "not a shardmark state"),
        (lambda s: s | {"format": 4}, "format 4.*format 3.*Upgrade"),
        (lambda s: s | {"detail": s["detail"][:-9]}, "damaged"),
        (lambda s: s | {"detail": s["detail"].replace("[4,", "[8,", 1)}, "damaged"),
        (lambda s: s | {"detail": None}, "damaged"),
        (lambda s: s | {"position": 4}, "damaged.*seek"),
        (lambda s: {"format": 1}, "damaged"),
        (lambda s: s | {"detail": " " * (MAX_STATE_BYTES + 1)}, "limit"),
        (lambda s: dump_state(State(plan=Plan(lanes=10**12))), "damaged.*lanes"),
    ],
)
def test_a_damaged_state_is_refused(folder, midway, damage, message):
    loader = make(folder)
    batches = iter(loader)
    head, before = ids(batches, 3), saved(loader)
    with pytest.raises(StateMismatchError, match=message):
        loader.load_state_dict(damage(midway))
    assert saved(loader) == before
    assert head + ids(batches) == ids(make(folder))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda f: make(f, seed=5), "seed=0.*seed=5"),
        (lambda f: make(f, lanes=3), "8 lanes.*lanes=3"),
        (lambda f: StatefulDataLoader(recipe(f).shuffle(0, 10), 4, seed=3), "seed=0.*seed=3"),
        (lambda f: StatefulDataLoader(recipe(f).shuffle(0, 11), 4), "buffer_size=10.*buffer_size=11"),
        (lambda f: StatefulDataLoader(recipe(f).shuffle(0, 10).filter(bool), 4), "this loader has.*filter"),
        (lambda f: StatefulDataLoader(stream(f).shuffle(seed=1, buffer_size=10), 4), "seed=0.*seed=[1-9]"),
        (lambda f: StatefulDataLoader(range(120), 4), "map-style"),
    ],
)
def test_another_recipe_is_refused(folder, midway, other, message):
    with pytest.raises(StateMismatchError, match=message):
        other(folder).load_state_dict(midway)


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "csv"])
@pytest.mark.parametrize("change", ["resized", "added", "removed"])
def test_drifted_files_are_refused(tmp_path, kind, change):
    before = saved(make(write(tmp_path, [9, 9], kind)))
    if change == "removed":
        (tmp_path / f"part-001.{kind}").unlink()
    else:
        save(tmp_path / f"part-00{1 if change == 'resized' else 2}.{kind}", [row(0)])
    with pytest.raises(StateMismatchError, match=r"2 files of \d+ bytes.*\d files of \d+ bytes"):
        make(tmp_path).load_state_dict(before)


def test_moved_and_touched_data_resumes(folder, midway, tmp_path):
    rest = ids(make(folder))[44:]
    moved = shutil.move(folder, tmp_path / "elsewhere")
    os.utime(moved / "part-000.parquet", (1, 1))
    assert ids(resumed(make(moved), midway)) == rest


def test_another_tokenizer_is_refused(folder, gpt2):
    other = copy.deepcopy(gpt2)
    ours, theirs = (StatefulDataLoader(recipe(folder).tokenize(each)) for each in (gpt2, other))
    theirs.load_state_dict(saved(ours))
    other.add_tokens(["row 1"])
    with pytest.raises(StateMismatchError, match=r"tokenizer \w+.*tokenizer \w+"):
        theirs.load_state_dict(saved(ours))
    assert theirs.peek()["input_ids"][0].item() == gpt2("row")["input_ids"][0]


@pytest.mark.parametrize(("kind", "sizes"), [("parquet", [50] * 30), ("parquet", [3] * 900), ("jsonl", [9000] * 3)])
def test_a_state_is_small(tmp_path, gpt2, kind, sizes):
    data = recipe(write(tmp_path, sizes, kind)).filter(bool).shuffle(0, 20).tokenize(gpt2).pack(16)
    for built, sources in ((data.repeat(None), 1), (mix({"web": data, "code": data}, {"web": 1, "code": 2}), 2)):
        loader = StatefulDataLoader(built, 4)
        take(loader, 300)
        assert len(json.dumps(loader.state_dict())) <= 2048 + 512 * 8 * sources


def test_a_changed_filter_that_ends_a_lane_early_is_noticed(folder):
    first = StatefulDataLoader(recipe(folder, lanes=1).filter(bool), 4)
    take(first, 20)
    bare = parse_state(saved(first))
    bare.cursors = {}
    second = resumed(StatefulDataLoader(recipe(folder).filter(lambda row: row["id"] < 9), 4), dump_state(bare))
    with pytest.raises(StateMismatchError, match="ends after 9 samples"), pytest.warns(UserWarning, match="replayed"):
        take(second)


def test_states_of_different_steps_do_not_merge(folder, midway):
    with pytest.raises(StateMismatchError, match="position: 44 and 0"):
        merge_states([midway, saved(make(folder))])


@pytest.mark.parametrize(
    ("kind", "options"), [("txt", {"sample_by": "paragraph"}), ("csv", {"skiprows": [3]}), ("csv", {"comment": "e"})]
)
def test_a_reader_option_that_changes_the_rows_is_refused(tmp_path, kind, options):
    folder = write(tmp_path, [70, 9], kind)
    take(loader := StatefulDataLoader(stream(folder), 4), 5)
    with pytest.raises(StateMismatchError, match=f"only this loader has {next(iter(options))}="):
        resumed(StatefulDataLoader(stream(folder, **options), 4), saved(loader))
    assert take(resumed(StatefulDataLoader(stream(folder, chunksize=99), 4), saved(loader)))


def test_a_state_without_reader_options_loads_and_has_them_from_then_on(tmp_path):
    def make(**options):
        return StatefulDataLoader(stream(tmp_path, **options), 4)

    write(tmp_path, [70, 9], "txt")
    take(first := make(keep_linebreaks=True), 5)
    as_released = parse_state(saved(first))
    as_released.reader_options = {}
    second = resumed(make(keep_linebreaks=True), dump_state(as_released))
    assert take(second, 3) == take(make(keep_linebreaks=True), 8)[5:]
    with pytest.raises(StateMismatchError, match="keep_linebreaks"):
        resumed(make(), saved(second))


def test_persistent_workers_follow_a_state_into_its_plan(folder):
    take(other := StatefulDataLoader(recipe(folder, lanes=3).shuffle(), 4), 9)
    loader = StatefulDataLoader(recipe(folder).shuffle(), 4, num_workers=1, persistent_workers=True)
    take(loader)
    assert take(resumed(loader, saved(other))) == take(resumed(other, saved(other)))
