"""Finds the sources that two recipes share, from their fingerprints alone."""

from typing import NamedTuple

from shardmark.checkpoint.fingerprint import BRANCH_SEPARATOR, differences
from shardmark.checkpoint.state import Fingerprint, State

_CHANGEABLE = ("shuffle(", "map(", "filter(", "tokenize(", "pack(", "batch_by_length(", "repeat(", "exclude(", "seed=")
_COLUMNS = ("select_columns(", "remove_columns(", "rename_columns(")


class Branch(NamedTuple):
    """The fingerprint of a source, in the part that can change in mid-epoch and the part that cannot."""

    data: Fingerprint  # its bottom, and the branches below that, named as if it were the main line
    stages: list[str]

    @property
    def exclusion(self) -> list[str]:
        return [line for line in self.stages if line.startswith("exclude(")]


def is_mixture(state: State) -> bool:
    return bool(state.weight_changes)


def branch(state: State, name: str) -> Branch:
    lines = state.fingerprint[name]
    fixed = 1 + max(
        index for index, line in enumerate(lines) if not index or not line.startswith(_CHANGEABLE + _COLUMNS)
    )
    below = {inner: each for full, each in state.fingerprint.items() if (inner := name_within(full, name))}
    return Branch({"": lines[:fixed]} | below, lines[fixed:])


def source_names(state: State) -> list[str]:
    """Those of its mixture, or the empty name of its one source."""
    return sorted(state.weight_changes[-1].schedule[0][1]) if is_mixture(state) else [""]


def name_within(full: str, outer: str) -> str | None:
    """A branch's name as seen from an outer one, or None if it does not lie in that."""
    if not outer or full == outer:
        return full[len(outer) :]
    return full.removeprefix(outer + BRANCH_SEPARATOR) if full.startswith(outer + BRANCH_SEPARATOR) else None


def shared_sources(old: State, new: State) -> dict[str, str]:
    """The old name of each new source that the old recipe has too: under its own name, or else by its data."""
    old_names, new_names = source_names(old), source_names(new)
    shared = {name: name for name in new_names if name in old_names}
    for name in (name for name in new_names if name not in shared):
        data = branch(new, name).data
        unclaimed = (each for each in old_names if each not in shared.values() and branch(old, each).data == data)
        if (found := next(unclaimed, None)) is not None:
            shared[name] = found
    return shared


def list_changes(old: State, new: State, shared: dict[str, str]) -> list[str]:
    """For people to read."""
    changes = [
        f"source {name or 'data'!r} is no longer read" for name in source_names(old) if name not in shared.values()
    ]
    for name in source_names(new):
        if name not in shared:
            changes.append(f"source {name!r} starts from its beginning")
            continue
        if name != shared[name]:
            changes.append(f"source {shared[name] or 'data'!r} goes on as {name or 'data'!r}")
        then, now = ({name: branch(state, each).stages} for state, each in ((old, shared[name]), (new, name)))
        changes += differences(then, now, "the state", "this loader")
    if is_mixture(old) and is_mixture(new):
        changes += differences({"": old.fingerprint[""]}, {"": new.fingerprint[""]}, "the state", "this loader")
        if old.weight_changes[-1].schedule != new.weight_changes[-1].schedule:
            changes.append(f"the weights are now {new.weight_changes[-1].schedule}")
    return changes
