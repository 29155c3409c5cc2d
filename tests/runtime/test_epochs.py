"""The rules of epochs, for streams and map-style data alike."""

from collections import Counter
from itertools import islice

import pytest
from support import ids, recipe, resumed, saved, stream, take, write

from shardmark import StatefulDataLoader


@pytest.fixture(params=["stream", "map-style"])
def make(request, tmp_path):
    data = stream(write(tmp_path, [60, 40])) if request.param == "stream" else list(range(100))
    return lambda **options: StatefulDataLoader(data, 8, shuffle=True, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_two_epochs_and_two_more_equal_four(make, workers):
    unbroken, first = make(), make(num_workers=workers)
    whole, head = [take(unbroken) for _ in range(4)], [take(first) for _ in range(2)]
    second = resumed(make(num_workers=workers), saved(first))
    assert [*head, take(second), take(second)] == whole
    assert len({str(epoch) for epoch in whole}) == 4


def test_states_inside_and_after_the_loop_differ(make):
    loader = make()
    inside = [saved(loader) for _ in loader][-1]
    after, second = saved(loader), take(loader)
    again = resumed(make(), inside)
    assert (again.epoch, take(again), take(again)) == (0, [], second)
    again = resumed(make(), after)
    assert (again.epoch, take(again)) == (1, second)


def test_epochs_after_a_late_resume_are_full_with_persistent_workers(make):
    unbroken, first = make(), make()
    whole = [take(unbroken) for _ in range(4)]
    take(first, 12)
    second = resumed(make(num_workers=2, persistent_workers=True), saved(first))
    assert [take(second) for _ in range(4)] == [whole[0][12:], *whole[1:]]


def test_a_state_comes_back_as_it_was_loaded(make):
    first = make()
    take(first, 3)
    assert resumed(make(), saved(first)).state_dict() == saved(first)
    assert saved(make()).keys() == saved(first).keys()


def test_set_epoch_picks_the_pass_and_keeps_a_loaded_position(make):
    unbroken, first = make(), make()
    whole = [take(unbroken) for _ in range(3)]
    first.set_epoch(2)
    assert take(first, 3) == whole[2][:3]
    second = resumed(make(), saved(first))
    second.set_epoch(2)
    assert take(second) == whole[2][3:]
    second.set_epoch(2)
    assert take(second) == whole[2]
    with pytest.warns(UserWarning, match="abandons the resumed epoch 2"):
        resumed(second, saved(first)).set_epoch(0)
    for step, _ in enumerate(second):
        second.set_epoch(2)
        assert second.state_dict()["position"] == min(100, 8 * step + 8)
    assert take(second) == whole[2]


def test_a_break_counts_and_a_new_loop_starts_the_next_epoch(make):
    unbroken, first = make(), make(num_workers=2, persistent_workers=True)
    whole = [take(unbroken) for _ in range(2)]
    take(first, 3)
    second = resumed(make(), saved(first))
    assert take(first) == whole[1]
    assert take(second, 2) == whole[0][3:5]
    with pytest.warns(UserWarning, match="abandons the resumed epoch 0"):
        assert take(second) == whole[1]


def test_an_overtaken_loop_raises(make):
    loader = make()
    old = iter(loader)
    next(old), next(iter(loader))
    with pytest.raises(RuntimeError, match="peek"):
        next(old)


@pytest.mark.parametrize("workers", [0, 2])
def test_peek_consumes_nothing(make, workers):
    whole, loader = take(make()), make(num_workers=workers)
    assert take([loader.peek(), loader.peek()]) == [whole[0]] * 2
    batches = iter(loader)
    assert take([*islice(batches, 2), loader.peek(), *batches]) == [*whole[:3], *whole[2:]]


def test_an_endless_stream_goes_on_where_it_was(tmp_path):
    data = recipe(write(tmp_path, [30])).shuffle().repeat(None)
    whole, first = ids(StatefulDataLoader(data), 100), StatefulDataLoader(data)
    assert ids(first, 20) + ids(first, 25) == whole[:45]
    assert ids(resumed(StatefulDataLoader(data), saved(first)), 55) == whole[45:]
    assert whole[:30] != whole[30:60]


@pytest.mark.parametrize("shuffled", [False, True])
def test_an_endless_stream_favours_no_rows_of_uneven_shares(tmp_path, shuffled):
    data = recipe(write(tmp_path, [30, 30, 30]))  # nine row groups on eight lanes
    counts = Counter(ids(StatefulDataLoader((data.shuffle() if shuffled else data).repeat(None), 10), 900))
    assert len(counts) == 90
    assert 90 <= min(counts.values()) <= max(counts.values()) <= 110


def test_len_is_exact_or_raises(tmp_path):
    assert len(StatefulDataLoader(range(22), 4)) == 6
    with pytest.raises(TypeError, match="no len"):
        len(StatefulDataLoader(stream(write(tmp_path, [5]))))
