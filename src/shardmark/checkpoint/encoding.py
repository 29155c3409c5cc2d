"""A state as plain JSON, and back. Whatever comes back is untrusted: it is validated, and never unpickled.

This checks what can be checked without the recipe. The cursors within are checked by the nodes that own them.
"""

import math
import re
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.old_formats import OldPlan
from shardmark.checkpoint.plan import MAX_LANES, MixturePlan, Plan, Seeds, find
from shardmark.checkpoint.state import State
from shardmark.errors import StateMismatchError, damaged_state
from shardmark.order.draws import Schedule

T = TypeVar("T")

FORMAT = 3
MAX_STATE_BYTES = 1 << 28
KEYS = ("format", "epoch", "position", "detail")
"""The same at all times, as torch.distributed.checkpoint needs."""


def dump_state(state: State) -> dict[str, Any]:
    body = msgspec.json.encode(state)
    detail = _checksum(body) + body.decode()
    return {"format": FORMAT, "epoch": state.epoch, "position": state.position, "detail": detail}


def parse_state(saved: object) -> State:
    if not isinstance(saved, Mapping) or type(saved.get("format")) is not int:
        raise StateMismatchError("This is not a shardmark state: pass what state_dict() returned.")
    if not 1 <= saved["format"] <= FORMAT:
        raise StateMismatchError(
            f"The state has format {saved['format']}, and this release reads up to format {FORMAT}. Upgrade shardmark."
        )
    body = _body(saved.get("detail"))
    state = _decode(body, State)
    if saved["format"] < FORMAT:
        _take_old_fields(state, _decode(body, OldPlan), saved["format"])
    require(
        (state.epoch, state.position) == (saved.get("epoch"), saved.get("position")),
        "its epoch or position was changed; move with seek() or set_epoch()",
    )
    _check_lanes(state)
    _check_weights(state)
    return state


def _take_old_fields(state: State, old: OldPlan, saved_format: int) -> None:
    require(old.order <= saved_format, "its order is newer than its format")
    require(old.lanes <= MAX_LANES, "it has too many lanes")
    state.plan, state.old_plan = Plan(old.lanes, old.turn_length, _old_seeds(state)), old
    state.weights = old.eras[-1][1] if old.eras else None
    if saved_format == 1:  # its pack took eos_token_id=False for token 0
        for lines in state.fingerprint.values():
            lines[:] = [line.replace("eos=False", "eos=0") if line.startswith("pack(") else line for line in lines]


def _old_seeds(state: State) -> Seeds:
    """The old formats name the loader's seed only in the fingerprint, after a ``DistributedSampler``'s."""
    lines = (re.fullmatch(r"seed=([0-9]{1,100})", line) for line in reversed(state.fingerprint.get("", [])))
    seed = next((int(line[1]) for line in lines if line), 0)
    return Seeds(seed, seed, seed, are_of_old_format=True)


def _checksum(body: bytes) -> str:
    return f"{zlib.crc32(body):08x}"


def _body(detail: object) -> bytes:
    if not isinstance(detail, str):
        raise damaged_state("its detail is no text")
    require(len(detail) <= MAX_STATE_BYTES, f"it has {len(detail):,} bytes, and the limit is {MAX_STATE_BYTES:,}")
    body = detail[8:].encode(errors="replace")
    require(detail[:8] == _checksum(body), "its checksum is wrong")
    return body


def _decode(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (RecursionError, msgspec.MsgspecError) as error:
        raise damaged_state(error) from None


def _check_lanes(state: State) -> None:
    contradiction = "its lanes contradict each other"
    require(state.known <= state.position, contradiction)
    require(all(0 <= lane < state.lanes for lane in (*state.ends, *state.dropped, *state.cursors)), contradiction)
    if change := state.last_change:
        require(max(change.position, change.shift) <= state.known, "its last change lies beyond the position")
        require(not change.needs_cursors or len(state.cursors) == state.lanes, "it lacks the cursors of its change")
    for lane, cursor in state.cursors.items():
        require(cursor.count <= state.position - state.shift, f"the cursor of lane {lane} lies beyond the position")
        require(cursor.count >= 0 or state.last_change, f"the cursor of lane {lane} lies before the start")


def _check_weights(state: State) -> None:
    histories = [
        [(0, state.weights)] if state.weights is not None else [],
        state.old_plan.eras if state.old_plan else [],
    ]
    for mixture in find(state.plan.tree, MixturePlan):
        require(mixture.weights[-1].schedule[:1], "its weights are no schedule")
        require(mixture.weights[-1].schedule[0][1].keys() <= mixture.inputs.keys(), "it has weights of no source")
        histories.append([(change.position, change.schedule) for change in mixture.weights])
    for history in histories:
        positions = [position for position, _ in history]
        require(positions == sorted(positions), "its changes of weights are out of order")
        require(all(position <= state.position for position in positions), "its weights change beyond the position")
        require(all(_is_schedule(schedule) for _, schedule in history), "its weights are no schedule")


def _is_schedule(schedule: Schedule) -> bool:
    starts = [start for start, _ in schedule]
    if starts[:1] != [0] or starts != sorted(starts):
        return False
    phases = [list(weights.values()) for _, weights in schedule]
    return all(math.isclose(sum(weights), 1) and min(weights) >= 0 for weights in phases)
