"""The rules of epochs, seeks and loaded states, for a dataset and a loader alike."""

import sys
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from shardmark.checkpoint.encoding import KEYS, dump_state
from shardmark.checkpoint.state import LaneCursor, LastChange, State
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


class Learned(NamedTuple):
    """Fields of the state that hold only from a certain step on, and so must not be set while reading ahead."""

    ends: dict[int, int]
    findings: dict[str, list[int]]
    last_change: LastChange | None


class _Delivery(Struct, frozen=True):
    """What a state is to be after a step. Applying it again changes nothing."""

    state: State
    position: int
    step: int
    cursors: Mapping[int, LaneCursor]
    learned: Learned | None

    def apply_to(self, state: State) -> None:
        state.position = state.known = self.position
        state.step, state.ulysses_step = self.step, None
        state.cursors.update(self.cursors)
        if self.learned:
            state.ends, state.findings, state.last_change = self.learned


class Progress:
    def __init__(self, endless: bool) -> None:
        self.endless = endless
        self.state: State | None = None  # None until the lanes and the turn length are fixed
        self.finished: State | None = None  # the last whole epoch, until the next begins
        self.moves = 0  # tells a running loop that the state is no longer its own
        self.objects = Objects.BETWEEN_EPOCHS
        self._first_epoch = 0
        self._has_warned = False
        self._has_begun = False
        self._as_loaded: dict[str, Any] | None = None  # until something moves
        self._resumed: State | None = None  # the state that this epoch was resumed from
        self._delivery: _Delivery | None = None  # the latest
        self.is_epoch_chosen = False  # by a call or a load, and not only counted from 0

        # The first loop after a start or a load is a *look* if it takes one batch, as ``next(iter(loader))`` does.
        self._next_loop_may_look = True
        self._loop_may_look = False
        self._before_look: State | None = None

    @property
    def is_as_loaded(self) -> bool:
        """Whether it has loaded a state from beyond the first start, and has not moved since."""
        return bool(self._as_loaded and (self._as_loaded["epoch"] or self._as_loaded["position"]))

    @property
    def epoch(self) -> int:
        return self.state.epoch if self.state else self._first_epoch

    def current(self, fresh: Fresh) -> State:
        """The state, or the one that a start would make now."""
        return self.state or fresh().at_start(self._first_epoch)

    def fix(self, fresh: Fresh) -> State:
        """As ``current``, and from now on the lanes and the turn length stay."""
        self.state = self.current(fresh)
        return self.state

    def upcoming(self, fresh: Fresh, is_running: bool) -> State:
        """A copy of the state from which the next batch will come."""
        if self._before_look and not is_running:
            return self._before_look.copy()
        state = self.current(fresh)
        return state.at_start(state.epoch + 1) if self._is_used_up and not is_running else state.copy()

    def save(self, fresh: Fresh, complete: Callable[[State], State] = lambda state: state) -> dict[str, Any]:
        """``complete`` gets a copy of the state."""
        return dict(self._as_loaded or dump_state(without_finished_passes(complete(self._whole_copy(fresh)))))

    def _whole_copy(self, fresh: Fresh) -> State:
        """Another thread or a signal handler may ask while a step is half counted. A lock would hang the latter."""
        while True:
            delivery, state = self._delivery, self.current(fresh)
            twin = state.copy()
            if delivery and delivery.state is state:
                delivery.apply_to(twin)
            if delivery is self._delivery:
                return twin

    def take_seeds(self, fresh: State) -> None:
        """Fix the state with the seeds of a fresh one, before the first batch."""
        state = self.fix(lambda: fresh)
        if state.plan.seeds != fresh.plan.seeds:
            plan = replace(state.plan, seeds=fresh.plan.seeds)
            self.state = replace(state, plan=plan, fingerprint=state.fingerprint | fresh.fingerprint)
            self._as_loaded = None

    def allow_look(self) -> None:
        self._next_loop_may_look = True

    def take_back_look(self) -> None:
        """Call it when no loop is running."""
        if self._before_look:
            self.move(self._before_look)

    def load(self, state: State, saved: Mapping[str, Any]) -> None:
        """Go on from a checked state. ``saved`` is how it was given."""
        self.move(state)
        self._as_loaded = {key: saved[key] for key in KEYS}
        self._resumed = state.copy()
        self.is_epoch_chosen = True

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        self.is_epoch_chosen = True
        self.take_back_look()
        if epoch != self.epoch or self._is_used_up:
            self._start_epoch(epoch, f"set_epoch({epoch})")

    def seek(self, step: int, step_size: int, fresh: Fresh) -> None:
        state = self.fix(fresh).copy()
        state.step, state.ulysses_step = whole_number("step", step, 0), None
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

    def begin(self, uses_up_epoch: bool = False, may_look: bool = True) -> None:
        """A loop starts. Unless it does so at once, it uses up its epoch when it first delivers something."""
        self.take_back_look()
        self._loop_may_look = self._next_loop_may_look and may_look and not uses_up_epoch
        if self._is_used_up:
            self._warn_after_interrupt()
            self._start_epoch(self.epoch + 1, "A new loop")
        self._has_begun = uses_up_epoch
        self.finished = None

    def deliver(self, samples: int, cursors: Mapping[int, LaneCursor], learned: Learned | None) -> None:
        state = self.state
        assert state
        self._before_look = state.copy() if self._loop_may_look else None
        self._loop_may_look = self._next_loop_may_look = False
        self._delivery = _Delivery(state, state.position + samples, state.step + 1, cursors, learned)
        self._delivery.apply_to(state)
        self._has_begun = True
        self._as_loaded = None

    def interrupt(self) -> None:
        """Reading failed. Unlike a ``break``, that is no wish to leave the epoch: the next loop tries again."""
        self._before_look = None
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
        self.finished = self._as_loaded = self._before_look = None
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
                "Start the epochs at loader.epoch, and use peek() to look at a batch."
            )
        self._first_epoch = epoch
        self._resumed = None
        objects = Objects.BETWEEN_EPOCHS if self.objects is Objects.BETWEEN_EPOCHS else Objects.LEFT_EARLY
        self.move(self.state and self.state.at_start(epoch))
        self.objects = objects
