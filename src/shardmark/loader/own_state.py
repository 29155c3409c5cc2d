"""The states that the user's own objects keep: datasets, samplers and their iterators."""

from collections.abc import Callable, Sequence
from typing import Any

from shardmark.checkpoint import plain_data
from shardmark.errors import StateMismatchError, damaged_state, summary


def has_state(owner: Any) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def save(owners: Sequence[Any], warn: Callable[[str], None]) -> object:
    """Their states as JSON, or None if they have none that can be saved."""
    states = [owner.state_dict() if has_state(owner) else None for owner in owners]
    if all(state is None for state in states):
        return None
    try:
        return plain_data.encode(states)
    except TypeError as error:
        name = next(type(owner).__name__ for owner in owners if has_state(owner))
        warn(f"The state of {name} holds a {error}, which is not plain data. It is not saved, and a resume replays.")
        return None


def save_if_ready(owners: Sequence[Any]) -> object:
    """As ``save``, at a time when the owners may not expect it: many have no state before their first ``__iter__``."""
    try:
        return save(owners, lambda _: None)
    except Exception:
        return None


def parse(saved: object, owners: int) -> list[Any]:
    """A state for each of so many owners. Any may be None."""
    try:
        states = [None] * owners if saved is None else plain_data.decode(saved)
    except Exception as error:
        raise damaged_state(f"an object's own state does not decode: {summary(error)}") from None
    if not isinstance(states, list) or len(states) != owners:
        raise damaged_state(f"it does not hold the own states of {owners} objects")
    return states


def load(owner: Any, state: Any) -> None:
    if state is None:
        return
    try:
        owner.load_state_dict(state)
    except Exception as error:
        name = type(owner).__name__
        raise StateMismatchError(f"{name} does not take its own saved state: {summary(error)}") from error
