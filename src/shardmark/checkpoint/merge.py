"""Joins the states that several ranks saved at one step."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardmark.checkpoint.encoding import dump_state, parse_state
from shardmark.checkpoint.fingerprint import check_same_recipe
from shardmark.checkpoint.plan import decisions
from shardmark.checkpoint.state import State
from shardmark.errors import StateMismatchError


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the ranks' states of one step into one that has every lane's latest cursor.

    Any one of them resumes the job. This only makes that faster, where the ranks shared no process group.

    Args:
        states: What `state_dict` returned on each rank.

    Example:
        ```python
        loader.load_state_dict(merge_states([state, state]))
        ```
    """
    parsed = [parse_state(state) for state in states]
    if not parsed:
        raise ValueError("merge_states needs at least one state.")
    merged, *others = parsed
    for other in others:
        check_same_recipe(other, merged)
        for (what, ours), theirs in zip(_common_part(merged).items(), _common_part(other).values()):
            if ours != theirs:
                raise StateMismatchError(
                    f"The states differ in {what}: {ours} and {theirs}. Merge those of one step of one run."
                )
        merged.learn(other.cursors)
        merged.ends |= other.ends
        merged.dropped |= other.dropped
    return dump_state(merged)


def _common_part(state: State) -> dict[str, object]:
    """What the states of all ranks have alike."""
    return {
        "epoch": state.epoch,
        "position": state.position,
        "lanes": state.lanes,
        "turn length": state.turn_length,
        "weights": state.weights,
        "findings": state.findings,
        "plan": state.old_plan or decisions(state.plan.tree),
        "last change": state.last_change and (state.last_change.position, state.last_change.digest),
    }
