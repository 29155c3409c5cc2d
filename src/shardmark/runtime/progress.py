"""The rules of epochs, seeks and loaded states, for a dataset and a loader alike."""

import sys
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any

from shardmark.checkpoint.encoding import KEYS, dump_state
from shardmark.checkpoint.state import LaneCursor, State
from shardmark.errors import warn, whole_number
from shardmark.planning.in_use import without_finished_passes
from shardmark.planning.weights import check_can_replay

Fresh = Callable[[], State]
"""Makes the state of a first start. It lists files and reads the world size, so it is put off until needed."""


class Objects(Enum):
    """How the user's own dataset and sampler stand to the state. They matter if they have states of their own."""

    BETWEEN_EPOCHS = auto()  # they are the truth, and may be saved as they are
    LEFT_EARLY = auto()  # they are the truth, but their states would point into the epoch that was left
    TO_RESTORE = auto()  # the state is the truth


class Progress:
    def __init__(self, endless: bool) -> None:
        self.endless = endless
        self.state: State | None = None  # None until the lanes and the run length are fixed
        self.finished: State | None = None  # the last whole epoch, until the next begins
        self.moves = 0  # tells a running loop that the state is no longer its own
        self.objects = Objects.BETWEEN_EPOCHS
        self._first_epoch = 0
        self._has_warned = False
        self._has_begun = False
        self._as_loaded: dict[str, Any] | None = None  # until something moves
        self._resumed: State | None = None  # the state that this epoch was resumed from

    @property
    def epoch(self) -> int:
        return self.state.epoch if self.state else self._first_epoch

    def current(self, fresh: Fresh) -> State:
        """The state, or the one that a start would make now."""
        return self.state or fresh().at_start(self._first_epoch)

    def fix(self, fresh: Fresh) -> State:
        """As ``current``, and from now on the lanes and the run length stay."""
        self.state = self.current(fresh)
        return self.state

    def upcoming(self, fresh: Fresh, is_running: bool) -> State:
        """A copy of the state from which the next batch will come."""
        state = self.current(fresh)
        return state.at_start(state.epoch + 1) if self._is_used_up and not is_running else state.copy()

    def save(self, fresh: Fresh, complete: Callable[[State], State] = lambda state: state) -> dict[str, Any]:
        return dict(self._as_loaded or dump_state(without_finished_passes(complete(self.current(fresh)))))

    def load(self, state: State, saved: Mapping[str, Any]) -> None:
        """Go on from a checked state. ``saved`` is how it was given."""
        self.move(state)
        self._as_loaded = {key: saved[key] for key in KEYS}
        self._resumed = state.copy()

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        if epoch != self.epoch or self._is_used_up:
            self._start_epoch(epoch, f"set_epoch({epoch})")

    def seek(self, step: int, step_size: int, fresh: Fresh) -> None:
        state = self.fix(fresh).copy()
        state.step = whole_number("step", step, 0)
        state.position = self._position_of(state.step, step_size)
        if state.last_change and state.position < state.last_change.position:
            raise ValueError(f"The run changed at sample {state.last_change.position}: load an earlier checkpoint.")
        state.known = state.position if self.endless else min(state.position, state.known)
        counts = state.lane_counts()
        candidates, state.cursors = state.cursors, {}
        state.learn(candidates, counts)
        if self._resumed:
            state.learn(self._resumed.cursors, counts)
        check_can_replay(state)
        self.move(state)

    def begin(self, uses_up_epoch: bool = False) -> None:
        """A loop starts. Unless it does so at once, it uses up its epoch when it first delivers something."""
        if self._is_used_up:
            self._warn_after_interrupt()
            self._start_epoch(self.epoch + 1, "A new loop")
        self._has_begun = uses_up_epoch
        self.finished = None

    def deliver(self, samples: int, cursors: Mapping[int, LaneCursor]) -> None:
        state = self.state
        assert state
        state.position = state.known = state.position + samples
        state.step += 1
        state.cursors.update(cursors)
        self._has_begun = True
        self._as_loaded = None

    def interrupt(self) -> None:
        """Reading failed. Unlike a ``break``, that is no wish to leave the epoch: the next loop tries again."""
        self._has_begun = False

    def finish(self, cursors: Mapping[int, LaneCursor], next_cursors: dict[int, LaneCursor], objects: Objects) -> None:
        """A loop ran out. ``next_cursors`` are those from which the next epoch starts."""
        finished = self.state
        assert finished
        finished.cursors.update(cursors)
        self._resumed = None
        self._start_epoch(self.epoch + 1, "")
        assert self.state
        self.state.cursors, self.finished, self.objects = next_cursors, finished, objects

    def move(self, state: State | None) -> None:
        self.state = state
        self.finished = self._as_loaded = None
        self._has_begun = False
        self.objects = Objects.TO_RESTORE
        self.moves += 1

    @property
    def _is_used_up(self) -> bool:
        """Whether the next loop starts the next epoch."""
        return self._has_begun and not self.endless

    def _warn_after_interrupt(self) -> None:
        """Ctrl-C in a loop's body looks to us like a ``break``. But an interactive Python remembers it."""
        is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        if is_interrupted and self.state and not self._has_warned:
            self._has_warned = True
            warn(
                f"The last loop was interrupted at step {self.state.step} of epoch {self.epoch}, and this one starts "
                "the next epoch. To go on instead, call load_state_dict(state_dict()) before the loop."
            )

    def _position_of(self, step: int, step_size: int) -> int:
        """Steps count on from the loaded state, since those before it may have had another size."""
        base = self._resumed
        if base is None or not step or base.position == base.step * step_size:
            return step * step_size
        if step < base.step:
            raise ValueError(
                f"The first {base.step} steps held {base.position} samples, not {step_size} each, so step {step} "
                "cannot be placed. Use the run's world_size * batch_size, or an earlier checkpoint."
            )
        return base.position + (step - base.step) * step_size

    def _start_epoch(self, epoch: int, cause: str) -> None:
        if self._resumed and self._resumed.position and self.state:
            warn(
                f"{cause} starts epoch {epoch} and abandons the resumed epoch {self.epoch} at step {self.state.step}. "
                "Use peek() to look at a batch, and start the epochs at loader.epoch."
            )
        self._first_epoch = epoch
        self._resumed = None
        objects = Objects.BETWEEN_EPOCHS if self.objects is Objects.BETWEEN_EPOCHS else Objects.LEFT_EARLY
        self.move(self.state and self.state.at_start(epoch))
        self.objects = objects
