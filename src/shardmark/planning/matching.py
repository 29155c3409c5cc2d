"""Finds the sources of a saved plan in today's recipe, although they may have other names or more files."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardmark.checkpoint.fingerprint import check_same_contents, differences
from shardmark.checkpoint.plan import NodePlan, SourcePlan, StagePlan, as_ranges, find, numbers_in, rewritten
from shardmark.checkpoint.state import State
from shardmark.errors import StateMismatchError
from shardmark.pipeline.needs import Needs
from shardmark.planning.builder import Builder, other_rows_held_out
from shardmark.planning.planner import Planner
from shardmark.planning.reading import plain_plan
from shardmark.planning.shapes import shape_of
from shardmark.sources.source import Source
from shardmark.storage.files import describe_files


class Match(NamedTuple):
    branch: str  # today's
    source: Source
    added: frozenset[int]  # the numbers of the files that the saved source lacked


Matches = dict[str, Match]
"""By the saved source's branch."""


def find_added_files(source: Source, data: Sequence[str], files: int) -> frozenset[int] | None:
    """Which files must go for a source to be the saved one, which has these lines. None if it is another source.

    ``added=`` may name the files of earlier changes too, so any number of its first patterns may be out of date.
    """
    if source.data_lines() == tuple(data):
        return frozenset()
    todays = source.described.files
    if not source.can_have_more_files or not 0 < files < len(todays):
        return None
    for first_pattern in reversed(range(len(source.added) + 1)):
        named = frozenset().union(*source.added[first_pattern:])
        kept = [file for file in range(len(todays)) if file not in named][:files]
        added = frozenset(range(len(todays))).difference(kept)
        has_same_files = data[0].endswith(describe_files([todays[file] for file in kept]))
        if has_same_files and source.without_files(added).data_lines() == tuple(data):
            return added
    return None


def todays_sources(builder: Builder) -> dict[str, Source]:
    return {branch: node for branch, node in builder.root.nodes() if isinstance(node, Source)}


def match_sources(saved: Iterable[SourcePlan], todays: dict[str, Source]) -> Matches:
    """Each under its own name if it can be, and otherwise by its data."""
    unmatched: dict[str, SourcePlan] = {}
    for plan in saved:
        unmatched.setdefault(plan.branch, plan)
    unclaimed, matches = dict(todays), {}

    def try_to_match(old: SourcePlan, branch: str) -> None:
        if old.branch in unmatched and branch in unclaimed:
            added = find_added_files(unclaimed[branch], old.data, old.files)
            if added is not None:
                matches[unmatched.pop(old.branch).branch] = Match(branch, unclaimed.pop(branch), added)

    for old in list(unmatched.values()):
        try_to_match(old, old.branch)
    for old in list(unmatched.values()):
        for branch in list(unclaimed):
            try_to_match(old, branch)

    if clashing := sorted(unmatched.keys() & todays.keys()):
        then = {branch: list(unmatched[branch].data) for branch in clashing}
        raise other_data(differences(then, {name: list(todays[name].data_lines()) for name in clashing}, *_SIDES))
    if not matches:
        raise StateMismatchError("The state and this recipe have no source in common. Start without the state.")
    return matches


_SIDES = "the state", "this loader"


def other_data(found: list[str]) -> StateMismatchError:
    return StateMismatchError(
        f"The state was saved for other data: {'; '.join(found)}. Even with strict=False, a source must keep its "
        "files, and its skip and take. Leave files out with exclude=, and name new ones with added= unless they "
        "sort last."
    )


def check_matches(matches: Matches, saved: State, fresh: State) -> None:
    """Refuse files that have the saved names and sizes, and other contents or reader options."""
    then, now = State(contents=saved.contents, reader_options=saved.reader_options), State()
    for old_branch, (branch, source, added) in matches.items():
        if branch in fresh.reader_options:
            now.reader_options[old_branch] = fresh.reader_options[branch]
        content = fresh.contents.get(branch)
        if added and content:
            is_its_own = content == source.described.listing.content()  # and not that of a whole chain
            content = source.without_files(added).described.listing.content() if is_its_own else None
        if content:
            now.contents[old_branch] = content
    check_same_contents(then, now, [])


def check_same_rows_held_out(match: Match, old: SourcePlan, builder: Builder) -> None:
    """New files must not move the rows that ``skip`` and ``take`` pick, or held-out rows would be trained on."""
    before = match.source.without_files(match.added)
    builder.prepare(match.branch, before, old)
    builder.prepare(match.branch, match.source)
    files = (file for file in range(len(match.source.weights)) if file not in match.added)
    if match.added and any(before.picked(then) != match.source.picked(now) for then, now in enumerate(files)):
        raise StateMismatchError(
            "With the new files, skip or take picks other rows of the old ones. Add them as another source of mix()."
        )


def holdouts_for_next_epoch(saved: State, planner: Planner) -> tuple[NodePlan, ...]:
    """Any data may follow an epoch. But data that has been trained on must keep the rows that were held out of it."""
    todays, kept = todays_sources(planner.builder), []
    for old in saved.plan.holdouts:
        try:
            matches = match_sources(find(old, SourcePlan), todays)
        except StateMismatchError:  # today's files are others
            continue
        if isinstance(old, StagePlan):
            _check_same_stages_below(as_of_today(old, matches), old.label, planner)
            kept.append(as_of_today(old, matches))
        elif isinstance(old, SourcePlan) and (old.extent or matches[old.branch].source.holdouts):
            branch, source, _ = match = matches[old.branch]
            check_same_rows_held_out(match, old, planner.builder)
            kept.append(plain_plan(source, Needs(1, 1, branch=branch), affordable_places=1))
    return tuple(kept)


def _check_same_stages_below(old: NodePlan, label: str, planner: Planner) -> None:
    """Of a stage that counts rows as it runs. If the recipe still has it, it must count the same ones."""
    is_still_there = any(node.holds_rows_out and node.label == label for _, node in planner.described.nodes())
    if is_still_there and shape_of(old) not in map(shape_of, find(planner.outline(), StagePlan)):
        raise other_rows_held_out()


def check_same_indices(match: Match, old: SourcePlan) -> None:
    if match.source.row_numbers and min(match.added, default=old.files) < old.files:
        raise StateMismatchError(
            "The new files sort in front of old ones, whose rows would then get other indices. "
            "Name them so that they sort last, or add them as another source of mix()."
        )


def as_of_today(tree: NodePlan, matches: Matches) -> NodePlan:
    """A saved tree whose sources have today's names, and know which of today's files they lack."""

    def update(node: NodePlan) -> NodePlan:
        if not isinstance(node, SourcePlan) or node.branch not in matches:
            return node
        branch, source, added = matches[node.branch]
        if added:
            earlier_files = [file for file in range(len(source.described.files)) if file not in added]
            added_since = added | {earlier_files[file] for file in numbers_in(node.added_since)}
            node = replace(node, added_since=as_ranges(added_since))
        return replace(node, branch=branch)

    return rewritten(tree, update)
