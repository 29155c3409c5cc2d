"""Draws from several inputs: by weight, in turn, or one after another."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmark.blocks import Block, join
from shardmark.node import Blocks, Eras, Lane, Mark, Node, Tap, branch
from shardmark.origins import NOWHERE
from shardmark.randomness import GOLDEN
from shardmark.sources.source import Source
from shardmark.stages.repeat import Repeat
from shardmark.state import Fingerprint, Schedule

_DRAWS = 64  # to a block


class Mix(Node):
    """Cursor: the number of draws, each input's mark, and the inputs that have run out.

    ``rule`` says what the end of an input means: it is "endless" (there is none), "concatenate", or a stopping
    strategy of ``interleave_datasets``. Without a schedule the inputs take turns.
    """

    def __init__(self, sources: Mapping[str, Node], schedule: Schedule | None, rule: str) -> None:
        self.sources, self.schedule, self.rule = dict(sources), schedule, rule
        self.policy = max((node.policy for node in sources.values()), key=lambda p: (p.skip, p.max_skipped))
        finite = [name for name, node in sources.items() if not node.endless]
        self.endless = not finite if rule == "first_exhausted" else len(finite) < len(sources)

    def inputs(self) -> dict[str, Node]:
        return self.sources

    def fingerprint(self) -> Fingerprint:
        """Our own weights may change at a resume, and are left out. Those of a mixture further down may not."""
        lines = {"": ["mix" if self.rule == "endless" else f"{self.rule}({self.schedule or len(self.sources)})"]}
        for name, node in self.sources.items():
            lines |= {branch(name, key): value for key, value in node.fingerprint().items()}
            if inner := mixture(node):
                lines[name] = [*lines[name], f"weights {inner.schedule}"]
        return lines

    def open(self, lane: Lane, cursor: Any) -> Blocks:
        return _Draws(self, lane, cursor).blocks()


class _Draws:
    def __init__(self, mix: Mix, lane: Lane, cursor: Any) -> None:
        self.mix, self.lane = mix, lane
        drawn, marks, spent = cursor or (0, {}, [])
        self.drawn: int = drawn
        self.marks: dict[str, Mark] = dict(marks)
        self.spent, self.taps = list(spent), dict[str, Tap]()
        schedule = mix.schedule
        if mix.rule == "concatenate" and lane.shuffling:  # a shuffle should meet all parts at once
            schedule = [(0, {name: float(_bytes(node) or 1) for name, node in mix.sources.items()})]
        own = Eras([(0, schedule)] if schedule else [])
        self.eras = lane.eras if lane.eras and mix.rule == "endless" else own
        if self.eras.schedules and not self._over():
            for name in sorted(set(self._picks()) & mix.sources.keys()):
                self._tap(name)

    def blocks(self) -> Blocks:
        while not self._over():
            picks = self._picks()
            self.drawn = self.eras.drawn = self.drawn + _DRAWS
            block = self._draw(picks)
            self.marks = self.marks | {name: tap.mark() for name, tap in self.taps.items()}
            yield block, (self.drawn, self.marks, sorted(self.spent))

    def _over(self) -> bool:
        weights = self.mix.schedule[0][1] if self.mix.schedule else dict.fromkeys(self.mix.sources, 1)
        over = [name in self.spent for name, weight in weights.items() if weight]
        return any(over) if self.mix.rule == "first_exhausted" else all(over)

    def _picks(self) -> list[str]:
        lane, draws = self.lane, np.arange(self.drawn, self.drawn + _DRAWS)
        if not self.eras.schedules:
            names = list(self.mix.sources)
            if self.mix.rule == "concatenate":
                return [next(name for name in names if name not in self.spent)] * _DRAWS
            return [names[draw % len(names)] for draw in draws.tolist()]
        # A draw's place in the global order decides, so any stretch of that order is close to the weights.
        places = (draws // lane.run * lane.count + lane.index) * lane.run + draws % lane.run
        spots = (places.astype(np.uint64) * GOLDEN >> np.uint64(11)) / 2.0**53
        picks: NDArray[Any] = np.empty(_DRAWS, dtype=object)
        for switch, schedule in self.eras.schedules:
            for start, weights in schedule:
                if (later := (draws >= switch) & (places >= start)).any():
                    names = sorted(name for name, weight in weights.items() if weight and not self._gone(name))
                    edges = np.cumsum([weights[name] for name in names])
                    chosen = np.searchsorted(edges[:-1], spots[later] * edges[-1], side="right")
                    picks[later] = np.array(names, dtype=object)[chosen]
        return list(picks)

    def _gone(self, name: str) -> bool:
        return name in self.spent and self.mix.rule != "all_exhausted"

    def _draw(self, picks: list[str]) -> Block:
        slots: dict[str, list[int]] = {}
        for slot, name in enumerate(picks):
            slots.setdefault(name, []).append(slot)
        parts, filled, last_rows = [], [], []
        for name, wanted in slots.items():
            taken = [] if self._gone(name) else [self._take(name, len(wanted))]
            if self.mix.rule != "endless" and name not in self.spent and self._runs_out(name, taken):
                count = sum(len(block.tags) for block in taken)
                last_rows.append(wanted[count - 1] if count else wanted[0] - 1)
                self.spent.append(name)
                if self.mix.rule == "all_exhausted":
                    self.marks[name] = ((1, None), 0)  # from here on, a cursor of Repeat
                    del self.taps[name]
                    taken.append(self._take(name, len(wanted) - count))
            parts += taken
            filled += wanted[: sum(len(block.tags) for block in taken)]
        order = np.argsort(filled).astype(np.intp)
        if last_rows and self._over() and self.mix.rule in ("first_exhausted", "all_exhausted"):
            stop = min(last_rows) if self.mix.rule == "first_exhausted" else max(last_rows)
            order = order[: sum(slot <= stop for slot in filled)]
        return join(parts).pick(order)

    def _runs_out(self, name: str, taken: list[Block]) -> bool:
        while (block := self.taps[name].load()) and not block.tags:
            taken.append(self.taps[name].pass_empty())
        return block is None

    def _take(self, name: str, count: int) -> Block:
        if name in self.mix.sources:
            return self._tap(name).take(count)
        # A dropped source is only ever fast-forwarded over: move its mark without reading.
        cursor, used = self.marks.get(name) or (None, 0)
        self.marks = self.marks | {name: (cursor, used + count)}
        return Block([{} for _ in range(count)], [NOWHERE] * count)

    def _tap(self, name: str) -> Tap:
        if name not in self.taps:
            lane, node, names = self.lane, self.mix.sources[name], list(self.mix.sources)
            before = (other for label in names[: names.index(name)] for _, other in self.mix.sources[label].nodes())
            source = lane.source + sum(isinstance(other, Source) for other in before)
            lane = replace(lane, key=(*lane.key, name), name=branch(lane.name, name), source=source, eras=None)
            self.taps[name] = (Repeat(node, None) if name in self.spent else node).tap(lane, self.marks.get(name))
        return self.taps[name]


def mixture(node: Node) -> Mix | None:
    """The ``mix`` on a recipe's main line: the one that a resume may reweight."""
    *_, last = node.line()
    return last if isinstance(last, Mix) and last.rule == "endless" else None


def as_schedule(weights: Mapping[Any, Any], names: set[str]) -> Schedule:
    """Check users' weights, plain or by sample number, and scale each set to a sum of 1."""
    if not isinstance(weights, Mapping):
        raise TypeError("weights must be {name: weight}, or {sample: {name: weight}} for a schedule.")
    phases = {0: weights} if all(isinstance(key, str) for key in weights) else weights
    if 0 not in phases or not all(isinstance(key, int) and key >= 0 for key in phases):
        raise ValueError(f"A schedule's keys are sample numbers, and the first is 0. These are {list(phases)}.")
    schedule = []
    for start, phase in sorted(phases.items()):
        if set(phase) != names:
            raise ValueError(f"The weights name {sorted(phase)}, and the sources are {sorted(names)}.")
        total = math.fsum(phase.values())
        if not 0 < total < math.inf or min(phase.values()) < 0:
            raise ValueError(f"Weights must be finite, not negative and not all 0. These are {dict(phase)}.")
        schedule.append((start, {name: float(phase[name] / total) for name in sorted(phase)}))
    return schedule


def _bytes(node: Node) -> int:
    return sum(sum(other.weights) for _, other in node.nodes() if isinstance(other, Source))
