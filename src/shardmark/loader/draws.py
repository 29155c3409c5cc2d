"""Runs a sampler for one epoch. Its *draws* are indices, or whole batches if it makes its own.

A resume draws again from the start of the epoch, which is exact for any sampler that its state and our seed decide.
Only if that does not lead to the saved state, say because the training loop has changed it, is that state loaded.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import RandomSampler

from shardmark.checkpoint.cursor import Cursor
from shardmark.loader import own_state
from shardmark.loader.adapter import seed_shuffling
from shardmark.order.seeds import derive_seed, permutation
from shardmark.pipeline.global_generators import reseed
from shardmark.pipeline.seeding import PrivateGenerators

_CHUNK = 4096  # draws are made under one seed
_END = object()
OWNERS = 3  # of states: the sampler, the sampler within it, and its iterator


class SamplerCursor(Cursor, frozen=True):
    first: object  # the own states at the start of the epoch
    last: object = None  # and after the latest draw
    holds_position: bool = False  # whether drawing changes them


def first_cursor(sampler: Any) -> SamplerCursor:
    """Of a sampler that is between two epochs."""
    return SamplerCursor(own_state.save_if_ready([sampler, getattr(sampler, "sampler", None), None]))


class Draws:
    def __init__(self, sampler: Any, seed: int, epoch: int, warn: Callable[[str], None]) -> None:
        self.count = 0  # of those taken
        self._samplers: list[Any] = [sampler, getattr(sampler, "sampler", None)]
        self._seed = seed
        self._epoch = epoch
        self._warn = warn
        self._generators = PrivateGenerators()
        self._iterator: Iterator[Any] | None = None
        self._ahead: deque[Any] = deque()
        self._first = first_cursor(sampler).first
        self._holds_position = False
        self._may_be_at_its_end = False
        self._has_ended = False

    def take(self, count: int) -> list[Any]:
        """Fewer only at the end. A sampler that has no state is drawn a chunk ahead, which is faster."""
        if len(self._ahead) < count:
            before = None if self._holds_position else own_state.save_if_ready(self._owners)
            with self._generators.active():
                while len(self._ahead) < count and self._draw():
                    pass
                rest = 0 if self._has_state else -(self.count + count) % _CHUNK
                while len(self._ahead) < count + rest and self._draw():
                    pass
            self._holds_position = self._holds_position or before != self._save()
        taken = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        self.count += len(taken)
        return taken

    def skip_to(self, position: int) -> None:
        while self.take(min(_CHUNK, position - self.count)):
            pass

    def cursor(self) -> SamplerCursor | None:
        last = self._save()
        return None if last is None else SamplerCursor(self._first, last, self._holds_position)

    def restore(self, cursor: SamplerCursor, position: int) -> None:
        with self._generators.active():
            if cursor.first not in (None, self._first):
                self._load_samplers(cursor.first)
                self._first, self._may_be_at_its_end = cursor.first, True
        self.skip_to(position)
        if cursor.last is None or (self.count, self._save()) == (position, cursor.last):
            return
        with self._generators.active():
            self._load_samplers(cursor.last)
            if cursor.holds_position:
                reseed(self._chunk_seed(0))  # under which it shuffled the first time
                self._iterator = iter(self._samplers[0])
                self.count, self._holds_position, self._has_ended = position, True, False
            own_state.load(self._iterator, own_state.parse(cursor.last, OWNERS)[-1])

    @property
    def _owners(self) -> list[Any]:
        return [*self._samplers, None if self._iterator is self._samplers[0] else self._iterator]

    @property
    def _has_state(self) -> bool:
        return any(map(own_state.has_state, self._owners))

    def _save(self) -> object:
        if not self._has_state:
            return None
        with self._generators.active():  # some save the global generators
            return own_state.save(self._owners, self._warn)

    def _load_samplers(self, saved: object) -> None:
        for sampler, state in zip(self._samplers, own_state.parse(saved, OWNERS)):
            own_state.load(sampler, state)

    def _chunk_seed(self, number: int) -> int:
        return derive_seed(self._seed, self._epoch, "sampler", number)

    def _draw(self) -> bool:
        """Add one draw to those ahead, unless the sampler has ended."""
        if self._has_ended:
            return False
        chunk, within = divmod(self.count + len(self._ahead), _CHUNK)
        if not within:
            reseed(self._chunk_seed(chunk))
        if self._iterator is None:
            self._iterator = self._open()
        draw = next(self._iterator, _END)
        may_start_over, self._may_be_at_its_end = self._may_be_at_its_end, False
        if draw is _END and may_start_over:  # it took the state after the last epoch for one within this
            self._iterator = None
            return self._draw()
        self._has_ended = draw is _END
        if not self._has_ended:
            self._ahead.append(list(draw) if isinstance(draw, list) else draw)  # it may fill the same list again
        return not self._has_ended

    def _open(self) -> Iterator[Any]:
        sampler = self._samplers[0]
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source):
            return map(int, permutation(len(sampler), derive_seed(self._seed, self._epoch)))
        for each in self._samplers:
            seed_shuffling(each, self._epoch, self._seed)
        draws: Iterator[Any] = iter(sampler)
        return draws
