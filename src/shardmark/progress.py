"""The rules of epochs, seeks and loaded states, for a dataset and a loader alike."""

from collections.abc import Callable, Mapping
from typing import Any

from shardmark.errors import StateMismatchError, warn
from shardmark.node import positive
from shardmark.order import consumed
from shardmark.state import Cursor, State, check, dump, parse

Fresh = Callable[[], State]
"""Makes the state of a first start. It lists files and reads the world size, so it is put off until needed."""


class Progress:
    def __init__(self, endless: bool) -> None:
        self.endless = endless
        self.state: State | None = None  # None until lanes and run length are fixed
        self.finished: State | None = None  # the last whole pass, until the next begins
        self.moves = 0  # tells a running loop that it must start again from the state
        self._epoch = 0
        self._begun = False
        self._loaded: dict[str, Any] | None = None  # as it was given, until something moves
        self._resumed: State | None = None  # the state that this pass was resumed from

    @property
    def epoch(self) -> int:
        return self.state.epoch if self.state else self._epoch

    def fix(self, fresh: Fresh) -> State:
        self.state = self.state or fresh().at_start(self._epoch)
        return self.state

    def upcoming(self, fresh: Fresh, running: bool) -> State:
        """A copy of the state from which the next batch will come."""
        state = self.state or fresh().at_start(self._epoch)
        return state.at_start(state.epoch + 1) if self._abandoned and not running else state.copy()

    def save(self, fresh: Fresh) -> dict[str, Any]:
        return dict(self._loaded or dump(self.state or fresh().at_start(self._epoch)))

    def load(self, saved: Mapping[str, Any], fresh: State, lanes: int | None, adopt: Callable[[State], None]) -> None:
        state = parse(saved)
        check(state, fresh)
        if lanes not in (None, state.lanes):
            raise StateMismatchError(
                f"The state has {state.lanes} lanes, and this dataset has lanes={lanes}. Leave lanes= out."
            )
        adopt(state)
        self.move(state)
        self._loaded, self._resumed = {key: saved[key] for key in dump(fresh)}, state.copy()

    def set_epoch(self, epoch: int) -> None:
        epoch = positive("epoch", epoch, 0)
        if epoch != self.epoch or self._abandoned:
            self._start(epoch, f"set_epoch({epoch})")

    def seek(self, step: int, batch: int, fresh: Fresh) -> None:
        """Steps count on from the loaded state, since those before it may have had another size."""
        state, base = self.fix(fresh).copy(), self._resumed
        position = positive("step", step, 0) * batch
        if base and step and base.position != base.step * batch:
            if step < base.step:
                raise ValueError(
                    f"The first {base.step} steps held {base.position} samples, not {batch} each, so step {step} "
                    "cannot be placed. Use the run's world_size * batch_size, or an earlier checkpoint."
                )
            position = base.position + (step - base.step) * batch
        if state.eras and position < state.eras[-1].position:
            raise ValueError(f"The mixture changed at sample {state.eras[-1].position}: load an earlier checkpoint.")
        state.step, state.position = step, position
        state.known = position if self.endless else min(position, state.known)
        counts = consumed(range(state.lanes), state.run, state.ends, state.known)
        candidates, state.cursors = state.cursors, {}
        for cursors in (candidates, base.cursors if base else {}):
            state.learn(cursors, counts)
        if state.eras and state.eras[0].position and len(state.cursors) < state.lanes:
            raise ValueError("The mixture's first weights are no longer in the state: load an earlier checkpoint.")
        self.move(state)

    def begin(self, counts: bool = False) -> None:
        """A loop starts. It uses up its epoch once it has delivered something, or at once if it ``counts``."""
        if self._abandoned:
            self._start(self.epoch + 1, "A new loop")
        self._begun, self.finished = counts, None

    def deliver(self, size: int, cursors: Mapping[int, Cursor]) -> None:
        state = self.state
        assert state
        state.position = state.known = state.position + size
        state.step += 1
        state.cursors.update(cursors)
        self._begun, self._loaded = True, None

    def interrupt(self) -> None:
        """Reading failed. Unlike a ``break``, that is no wish to leave the epoch: the next loop tries again."""
        self._begun = False

    def finish(self, cursors: Mapping[int, Cursor]) -> None:
        """A loop ran out."""
        assert self.state
        self.state.cursors.update(cursors)
        finished, self._resumed = self.state, None
        self._start(self.epoch + 1, "")
        self.finished = finished

    @property
    def _abandoned(self) -> bool:
        return self._begun and not self.endless

    def _start(self, epoch: int, cause: str) -> None:
        if self._resumed and self._resumed.position and self.state:
            warn(
                f"{cause} starts epoch {epoch} and abandons the resumed epoch {self.epoch} at step {self.state.step}. "
                "Use peek() to look at a batch, and start the epochs at loader.epoch."
            )
        self._epoch, self._resumed = epoch, None
        self.move(self.state and self.state.at_start(epoch))

    def move(self, state: State | None) -> None:
        self.state, self._begun, self._loaded, self.finished = state, False, None, None
        self.moves += 1
