"""What is saved, how it is checked, and how the ranks' states are joined. docs/state.md describes the format."""

import copy
import zlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec

from shardmark.errors import StateMismatchError

FORMAT = 1
MAX_STATE_BYTES = 1 << 28
MAX_LANES = 1 << 20
BRANCH = " > "  # joins the names of nested sources

Count = Annotated[int, msgspec.Meta(ge=0)]
Fingerprint = dict[str, list[str]]
"""One line for each source and stage, by the name of its branch. The main line of the recipe is named ""."""
Schedule = list[tuple[int, dict[str, float]]]
"""Mixture weights, each from a number of samples on."""


class Totals(msgspec.Struct, array_like=True, gc=False):
    """What one lane has delivered from one source in this epoch."""

    rows: int = 0
    tokens: int = 0
    passes: int = 0
    faults: int = 0
    skipped_rows: int = 0
    skipped_files: int = 0


class Cursor(msgspec.Struct, array_like=True, gc=False):
    """A shortcut into a lane: after ``count`` samples, its last stage stood at ``mark``."""

    count: Count = 0
    mark: Any = None
    totals: dict[str, Totals] = {}
    switches: dict[int, int] = {}  # by the position of an era, the draw of the mixture at which it began


class Era(msgspec.Struct, array_like=True):
    """Mixture weights, and the position at which a resume brought them in."""

    position: Count
    schedule: Schedule


class Content(msgspec.Struct, array_like=True):
    """A digest of the ids that a store gives its files' contents, and the Hub commit that held them."""

    kind: str
    digest: str
    commit: str


class State(msgspec.Struct, kw_only=True):
    """Where a run stands. The position is the truth; cursors are shortcuts to it."""

    epoch: Count = 0
    position: Count = 0
    step: Count = 0
    known: Count = 0  # ``ends`` is complete up to here; behind the position only after a seek
    lanes: Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)] = 1
    run: Annotated[int, msgspec.Meta(ge=1)] = 1
    fingerprint: Fingerprint = {}
    contents: dict[str, Content] = {}
    facts: dict[str, list[int]] = {}  # found once, by reading: bounds of skip and take, how an iterable splits
    eras: list[Era] = []
    ends: dict[int, Count] = {}
    cursors: dict[int, Cursor] = {}

    def copy(self) -> "State":
        twin = copy.copy(self)
        twin.facts, twin.ends, twin.cursors = dict(self.facts), dict(self.ends), dict(self.cursors)
        return twin

    def at_start(self, epoch: int) -> "State":
        changes = {"epoch": epoch, "position": 0, "step": 0, "known": 0, "ends": {}, "cursors": {}}
        return msgspec.structs.replace(self, eras=[Era(0, era.schedule) for era in self.eras[-1:]], **changes)

    def learn(self, cursors: Mapping[int, Cursor], counts: Mapping[int, int] | None = None) -> None:
        """Keep the later cursor of each lane, unless it lies beyond ``counts``."""
        for lane, cursor in cursors.items():
            later = lane not in self.cursors or cursor.count > self.cursors[lane].count
            if later and (counts is None or cursor.count <= counts.get(lane, -1)):
                self.cursors[lane] = cursor

    def totals(self) -> dict[str, Totals]:
        """Each source's totals over the lanes. ``passes`` counts those that every lane has finished."""
        by_source: dict[str, list[tuple[int, ...]]] = {}
        for cursor in self.cursors.values():
            for name, totals in cursor.totals.items():
                by_source.setdefault(name, []).append(msgspec.structs.astuple(totals))
        sums = {name: Totals(*map(sum, zip(*lanes))) for name, lanes in by_source.items()}
        for name, lanes in by_source.items():
            sums[name].passes = min(Totals(*lane).passes for lane in lanes)
        return sums


def dump(state: State) -> dict[str, Any]:
    """Plain JSON with the same keys at all times, as torch.distributed.checkpoint needs."""
    body = msgspec.json.encode(state)
    detail = f"{zlib.crc32(body):08x}{body.decode()}"
    return {"format": FORMAT, "epoch": state.epoch, "position": state.position, "detail": detail}


def parse(saved: object) -> State:
    if not isinstance(saved, Mapping) or type(saved.get("format")) is not int:
        raise StateMismatchError("This is not a shardmark state: pass what state_dict() returned.")
    if saved["format"] != FORMAT:
        raise StateMismatchError(
            f"The state has format {saved['format']}, and this release reads format {FORMAT}. Upgrade shardmark."
        )
    try:
        detail = msgspec.convert(saved.get("detail"), str)
        if len(detail) > MAX_STATE_BYTES:
            raise ValueError(f"it has {len(detail):,} bytes, and the limit is {MAX_STATE_BYTES:,}")
        body = detail[8:].encode()
        if detail[:8] != f"{zlib.crc32(body):08x}":
            raise ValueError("its checksum is wrong")
        state = msgspec.json.decode(body, type=State)
        if (state.epoch, state.position) != (saved.get("epoch"), saved.get("position")):
            raise ValueError("its epoch or position was changed; move with seek() or set_epoch()")
        if state.known > state.position or not all(0 <= lane < state.lanes for lane in (*state.ends, *state.cursors)):
            raise ValueError("its lanes contradict each other")
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise StateMismatchError(f"The state is damaged: {error}. Load another checkpoint.") from None
    return state


def differences(theirs: Fingerprint, ours: Fingerprint, they: str, we: str) -> list[str]:
    """A line for each branch that is not the same, with both values."""
    found = []
    for name in sorted(theirs.keys() | ours.keys()):
        first, second = theirs.get(name, []), ours.get(name, [])
        if first != second:
            left = [line for line in first if line not in second]
            right = [line for line in second if line not in first]
            left, right = (left, right) if left or right else (first, second)
            found.append(f"{f'source {name!r}: ' if name else ''}{they} has {left}, {we} has {right}")
    return found


def check(saved: State, fresh: State) -> None:
    """Refuse a state of other data or another recipe. A mixture's sources may come and go."""
    theirs, ours = saved.fingerprint, fresh.fingerprint
    if saved.eras and fresh.eras:
        both = {name.split(BRANCH)[0] for name in theirs} & {name.split(BRANCH)[0] for name in ours}
        theirs, ours = ({k: v for k, v in side.items() if k.split(BRANCH)[0] in both} for side in (theirs, ours))
    found = differences(theirs, ours, "the state", "this loader")
    pins = set()
    for name in saved.contents.keys() & fresh.contents.keys():
        then, now = saved.contents[name], fresh.contents[name]
        if then.kind == now.kind and then.digest != now.digest:
            found.append(f"the files' contents were {then.digest} and are {now.digest}")
            pins.add(then.commit)
    if found:
        fix = "".join(f" Pin the saved data with load_dataset(..., revision={pin!r})." for pin in pins if pin)
        raise StateMismatchError(
            f"The state was saved for other data or another recipe: {'; '.join(found)}.{fix} "
            "Restore what changed (an unseeded shuffle() changes at every start), or start without the state."
        )


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the ranks' states of one step into one that has every lane's latest cursor.

    Any one of them resumes the job; this only makes it faster where the ranks shared no process group::

        loader.load_state_dict(merge_states([state_of_rank_0, state_of_rank_1]))
    """
    parsed = [parse(state) for state in states]
    if not parsed:
        raise ValueError("merge_states needs at least one state.")
    merged = parsed[0]
    for other in parsed[1:]:
        check(other, merged)
        for key in ("epoch", "position", "lanes", "run", "eras", "facts"):
            if getattr(merged, key) != getattr(other, key):
                raise StateMismatchError(
                    f"The states differ in {key}: {getattr(merged, key)} and {getattr(other, key)}. "
                    "Merge those of one step of one run."
                )
        merged.learn(other.cursors)
        merged.ends |= other.ends
    return dump(merged)
