"""Changing a mixture's weights or sources at a resume.

The state lists each change with its position. A lane takes a change up with its first draw that no later stage has
buffered, and notes that draw in its cursor. So a lane that is replayed from an older cursor draws as it did before.
"""

from shardmark.checkpoint.cursor import START, Bookmark, parse_cursor, require
from shardmark.checkpoint.state import LaneCursor, Schedule, State, WeightChange
from shardmark.errors import StateMismatchError
from shardmark.order.sequence import samples_before
from shardmark.pipeline.block import Block, join
from shardmark.pipeline.lane import LaneWeights
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.stream import RowStream
from shardmark.stages.combination import DrawCursor
from shardmark.stages.continued import ReadAsBefore
from shardmark.stages.mix import Mix
from shardmark.stages.slice import Slice
from shardmark.stages.token_mix import TokenMix


def main_mixture(root: AnyNode) -> Mix | None:
    """The ``mix`` on a recipe's main line: the one that a resume may reweight."""
    line = list(root.main_line())
    is_sliced = any(isinstance(node, Slice) for node in line)
    return line[-1] if isinstance(line[-1], Mix) and not is_sliced else None


def is_mixture_last(root: AnyNode) -> bool:
    """Whether draws and samples are one, since no stage after the mixture buffers or counts."""
    return isinstance(root.parent if isinstance(root, ReadAsBefore) else root, Mix)


def first_weights(root: AnyNode) -> list[WeightChange]:
    """What a fresh state holds."""
    mixture = main_mixture(root)
    return [WeightChange(0, mixture.schedule)] if mixture else []


def current_weights(state: State) -> Schedule | None:
    return state.weight_changes[-1].schedule if state.weight_changes else None


def adopt_weights(state: State, root: AnyNode) -> None:
    """Note in a loaded state that this recipe's weights hold from its position on."""
    mixture = main_mixture(root)
    require(bool(mixture) == bool(state.weight_changes), "its weights do not fit the recipe")
    if mixture is None:
        return
    if current_weights(state) != mixture.schedule:
        state.weight_changes = [*_changes_in_use(state, root), WeightChange(state.position, mixture.schedule)]
    phases = [weights for change in state.weight_changes for _, weights in change.schedule]
    dropped = {name for weights in phases for name, weight in weights.items() if weight} - mixture.sources.keys()
    if dropped and (not is_mixture_last(root) or isinstance(mixture, TokenMix)):
        raise StateMismatchError(
            f"The state draws on {sorted(dropped)}, and this mixture has {sorted(mixture.sources)}. The stages after "
            "mix, or a mixture by tokens, need a source for a while: keep it, and give it weight 0."
        )


def check_seek(state: State) -> None:
    """Refuse a position whose recipe or weights the state no longer knows."""
    if state.new_start and (state.position < state.new_start.position or len(state.cursors) < state.lanes):
        raise ValueError("The recipe has changed in this epoch, so it cannot be replayed: load an earlier checkpoint.")
    changes = state.weight_changes
    if changes and state.position < changes[-1].position:
        raise ValueError(f"The mixture changed at sample {changes[-1].position}: load an earlier checkpoint.")
    if changes and changes[0].position and len(state.cursors) < state.lanes:
        raise ValueError("The mixture's first weights are no longer in the state: load an earlier checkpoint.")


def _changes_in_use(state: State, root: AnyNode) -> list[WeightChange]:
    """Those that some lane may still need: not the ones that all have passed, and none that never took effect."""
    changes = list(state.weight_changes) if state.position else []
    while len(changes) > 1 and _all_lanes_have_passed(state, root, changes[1]):
        del changes[0]
    return changes[:1] + [change for change in changes[1:] if change.position < state.position]


def _all_lanes_have_passed(state: State, root: AnyNode, change: WeightChange) -> bool:
    return all(_has_passed(state.cursors.get(lane), root, change) for lane in range(state.lanes))


def _has_passed(cursor: LaneCursor | None, root: AnyNode, change: WeightChange) -> bool:
    """Whether a lane that resumes from this cursor makes no more draws under the weights before a change."""
    if cursor is None or change.position not in cursor.first_draws:
        return False
    bookmark = parse_cursor(Bookmark, cursor.bookmark) or START
    outermost = next((inner for _, inner in root.cursors(bookmark.cursor) if isinstance(inner, DrawCursor)), None)
    return (outermost.draws if outermost else 0) >= cursor.first_draws[change.position]


def samples_before_changes(state: State) -> list[dict[int, int]]:
    """For each change after the first weights, how many samples each lane had given."""
    return [
        samples_before(change.position, range(state.lanes), state.run, state.ends)
        for change in state.weight_changes[1:]
    ]


class LaneReweighting:
    """Brings the changes of a state into one lane's ``weights``, each at its sample."""

    def __init__(self, state: State, root: AnyNode, cursor: LaneCursor, samples_at_changes: list[int]) -> None:
        self.weights = LaneWeights([(0, change.schedule) for change in state.weight_changes[:1]])
        self.first_draws: dict[int, int] = {}
        self._coming: list[tuple[int, WeightChange]] = []  # each with the lane's sample at which it is due
        for change, samples in zip(state.weight_changes[1:], samples_at_changes):
            if is_mixture_last(root) or not samples:
                self._apply(change, samples)
            elif change.position in cursor.first_draws:
                self._apply(change, cursor.first_draws[change.position])
            else:
                self._coming.append((samples, change))

    def take(self, samples: RowStream, start: int, stop: int) -> Block:
        """The lane's samples from ``start``, where the stream stands, up to ``stop``."""
        parts = []
        while self._coming and self._coming[0][0] < stop:
            due, change = self._coming.pop(0)
            require(due >= start, "a cursor has passed a change of weights without noting it")
            parts.append(samples.take(due - start))
            samples.load()
            self._apply(change, self.weights.draws)
            start = due
        return join([*parts, samples.take(stop - start)])

    def _apply(self, change: WeightChange, first_draw: int) -> None:
        self.weights.schedules.append((first_draw, change.schedule))
        self.first_draws = self.first_draws | {change.position: first_draw}  # cursors hold the old one
