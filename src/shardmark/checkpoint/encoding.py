"""A state as plain JSON, and back. Whatever comes back is untrusted: it is validated, and never unpickled.

This checks what can be checked without the recipe. The cursors within are checked by the nodes that own them.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec

from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.state import Schedule, State
from shardmark.errors import StateMismatchError, damaged_state

FORMAT = 2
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
    state = _decode(saved.get("detail"))
    require(
        (state.epoch, state.position) == (saved.get("epoch"), saved.get("position")),
        "its epoch or position was changed; move with seek() or set_epoch()",
    )
    require(state.order <= saved["format"], "its order is newer than its format")
    _check_lanes(state)
    _check_weights(state)
    if saved["format"] == 1:  # its pack took eos_token_id=False for token 0
        for lines in state.fingerprint.values():
            lines[:] = [line.replace("eos=False", "eos=0") if line.startswith("pack(") else line for line in lines]
    return state


def _checksum(body: bytes) -> str:
    return f"{zlib.crc32(body):08x}"


def _decode(detail: object) -> State:
    if not isinstance(detail, str):
        raise damaged_state("its detail is no text")
    require(len(detail) <= MAX_STATE_BYTES, f"it has {len(detail):,} bytes, and the limit is {MAX_STATE_BYTES:,}")
    body = detail[8:].encode(errors="replace")
    require(detail[:8] == _checksum(body), "its checksum is wrong")
    try:
        return msgspec.json.decode(body, type=State)
    except (RecursionError, msgspec.MsgspecError) as error:
        raise damaged_state(error) from None


def _check_lanes(state: State) -> None:
    contradiction = "its lanes contradict each other"
    require(state.known <= state.position, contradiction)
    require(all(0 <= lane < state.lanes for lane in (*state.ends, *state.dropped, *state.cursors)), contradiction)
    if state.new_start:
        has_all = len(state.cursors) == state.lanes and "" in state.chains
        require(has_all and state.new_start.position <= state.known, "it lacks the start of its changed recipe")
    for lane, cursor in state.cursors.items():
        require(cursor.count <= state.position, f"the cursor of lane {lane} lies beyond the position")


def _check_weights(state: State) -> None:
    positions = [change.position for change in state.weight_changes]
    require(positions == sorted(positions), "its changes of weights are out of order")
    require(all(position <= state.position for position in positions), "its weights change beyond the position")
    require(all(_is_schedule(change.schedule) for change in state.weight_changes), "its weights are no schedule")


def _is_schedule(schedule: Schedule) -> bool:
    starts = [start for start, _ in schedule]
    if starts[:1] != [0] or starts != sorted(starts):
        return False
    phases = [list(weights.values()) for _, weights in schedule]
    return all(math.isclose(sum(weights), 1) and min(weights) >= 0 for weights in phases)
