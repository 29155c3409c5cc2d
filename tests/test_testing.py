"""``assert_resumes`` notices each way in which a loader can fail to resume, and its cost grows linearly."""

import pytest

from shardmark.testing import assert_resumes

LENGTH = 60


class Counter:
    """A loader of the numbers below ``LENGTH`` that resumes exactly. Each subclass has one fault."""

    def __init__(self):
        self.step, self.resumed_at = 0, None

    def __iter__(self):
        while self.step < self.length():
            self.step += 1
            yield self.batch(self.step - 1)

    def length(self):
        return LENGTH

    def batch(self, step):
        return step

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = self.resumed_at = state["step"]


class StartsAgain(Counter):
    def load_state_dict(self, state):
        pass


class WrongSoonAfterOneCut(Counter):
    def batch(self, step):
        return -1 if (self.resumed_at, step) == (23, 28) else step


class WrongLongAfterAnyCut(Counter):
    def batch(self, step):
        return -1 if self.resumed_at and step > self.resumed_at + 40 else step


class WrongLongAfterOneCut(Counter):
    def batch(self, step):
        return -1 if (self.resumed_at, step) == (23, 55) else step


class EndsEarly(Counter):
    def length(self):
        return LENGTH - 1 if self.resumed_at else LENGTH


class EndsLate(Counter):
    def length(self):
        return LENGTH + 1 if self.resumed_at else LENGTH


class SavesWronglyAfterAResume(Counter):
    def state_dict(self):
        return {"step": self.step - (self.resumed_at or 0)}


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (StartsAgain, "Resumed at step 1, batch 1 is 0, not 1"),
        (WrongSoonAfterOneCut, "Resumed at step 23, batch 28"),
        (WrongLongAfterAnyCut, "Resumed at step 1, batch 42"),
        (EndsEarly, "the epoch ends at 59 batches, not 60"),
        (EndsLate, "batch 60 is 60, not the end of the epoch"),
        (SavesWronglyAfterAResume, "Resumed at step 2, batch 2 is 1, not 2"),
    ],
)
def test_a_fault_is_noticed(loader, message):
    with pytest.raises(AssertionError, match=message):
        assert_resumes(loader)


def test_a_run_is_read_to_its_end_from_each_cut_that_is_asked_for():
    with pytest.raises(AssertionError, match="Resumed at step 23, batch 55"):
        assert_resumes(WrongLongAfterOneCut, cuts=range(101))


@pytest.mark.parametrize("steps", [0, 1, 20, LENGTH, 100])
@pytest.mark.parametrize("cuts", [None, [], [0], [7, 7, 3, LENGTH, 999]], ids=str)
def test_a_sound_loader_passes(steps, cuts):
    assert_resumes(Counter, steps=steps, cuts=cuts)


def test_the_default_does_not_read_to_the_end_from_every_cut():
    read = []

    class Watched(Counter):
        def batch(self, step):
            read.append(step)
            return step

    assert_resumes(Watched)
    assert len(read) < 12 * LENGTH
