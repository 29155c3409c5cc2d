"""Whether two states belong to the same data and recipe, and if not, what differs.

The text of a fingerprint's lines is part of the state format.
"""

from collections.abc import Iterator

from shardmark.checkpoint.state import Fingerprint, State
from shardmark.errors import StateMismatchError, printable, warn
from shardmark.order.draws import Schedule

BRANCH_SEPARATOR = " > "
DIGEST_OF = "digest of "
"""A reader option whose name begins so is compared only if both states have it."""


def branch_name(*names: str) -> str:
    """The name of a source within a mixture within a mixture."""
    return BRANCH_SEPARATOR.join(filter(None, names))


def name_within(full: str, outer: str) -> str | None:
    """A branch's name as seen from an outer one, or None if it does not lie in that."""
    if not outer or full == outer:
        return full[len(outer) :]
    return full.removeprefix(outer + BRANCH_SEPARATOR) if full.startswith(outer + BRANCH_SEPARATOR) else None


def differences(theirs: Fingerprint, ours: Fingerprint, they: str, we: str) -> list[str]:
    """A line for each branch that is not the same, with both values."""
    found = []
    for source, only_theirs, only_ours in _unshared(theirs, ours):
        if only_theirs and only_ours:
            found.append(f"{source}{they} has {only_theirs}, where {we} has {only_ours}")
        else:
            found.append(f"{source}only {they if only_theirs else we} has {only_theirs or only_ours}")
    return found


def changes(then: Fingerprint, now: Fingerprint) -> list[str]:
    """The same, for the report of a change that was meant."""
    found = []
    for source, gone, new in _unshared(then, now):
        found += [f"{source}removed {gone}"] * bool(gone) + [f"{source}added {new}"] * bool(new)
    return found


def weights_line(schedule: Schedule) -> str:
    """For the same report. The weights are written as ``mix`` takes them."""
    return printable(f"the weights are now {schedule[0][1] if len(schedule) == 1 else dict(schedule)}")


def _unshared(first: Fingerprint, second: Fingerprint) -> Iterator[tuple[str, str, str]]:
    """For each branch that differs: its name as the start of a line, and the text of what only each side has."""
    for name in sorted(first.keys() | second.keys()):
        first_lines, second_lines = first.get(name, []), second.get(name, [])
        if first_lines == second_lines:
            continue
        only_first = [line for line in first_lines if line not in second_lines]
        only_second = [line for line in second_lines if line not in first_lines]
        if not only_first and not only_second:  # the same lines in another order
            only_first, only_second = first_lines, second_lines
        texts = (printable(" and ".join(lines)) for lines in (only_first, only_second))
        yield f"source {name!r}: " if name else "", next(texts), next(texts)


def check_same_recipe(saved: State, fresh: State) -> None:
    """Refuse a state of other data or another recipe. A mixture's sources may come and go."""
    theirs, ours = saved.fingerprint, fresh.fingerprint
    if saved.weights and fresh.weights:
        theirs, ours = _shared_sources(theirs, ours), _shared_sources(ours, theirs)
    found = differences(theirs, ours, "the state", "this loader")
    for name in saved.contents.keys() & fresh.contents.keys():
        then, now = saved.contents[name].times, fresh.contents[name].times
        if not found and then and now and then[0] == now[0] and then != now:  # a copy would have changed all times
            found.append("some of the files have been written to since")
    check_same_contents(saved, fresh, found)


def check_same_contents(saved: State, fresh: State, found: list[str]) -> None:
    """Refuse a state of files with other bytes or reader options. ``found`` has any other reasons to refuse it."""
    found = found + differences(option_lines(saved, fresh), option_lines(fresh, saved), "the state", "this loader")

    revisions = set()
    were_uploaded_again = False
    for name in saved.contents.keys() & fresh.contents.keys():
        then, now = saved.contents[name], fresh.contents[name]
        if then.kind != now.kind or then.digest == now.digest:
            continue
        if (then.are_hashes and now.are_hashes) or then.sample not in ("", now.sample):
            found.append(f"the files' contents were {then.digest} and are {now.digest}")
            revisions.add(then.commit)
        else:
            were_uploaded_again = True
    if found:
        pins = "".join(f" Pin the saved data with load_dataset(..., revision={each!r})." for each in revisions if each)
        raise StateMismatchError(
            f"The state was saved for other data or another recipe: {'; '.join(found)}.{pins} "
            "Restore what changed, or start without the state."
        )
    if were_uploaded_again:
        warn(
            "Some files were uploaded again since the state was saved, and their store does not tell whether the bytes "
            "are the same. Their names and sizes are, so the run goes on."
        )


def option_lines(state: State, other: State) -> Fingerprint:
    """A state's reader options, for the sources that both states have them for."""
    lines = {}
    for name in state.reader_options.keys() & other.reader_options.keys():
        ours, theirs = state.reader_options[name], other.reader_options[name]
        compared = sorted(key for key in ours if key in theirs or not key.startswith(DIGEST_OF))
        lines[name] = [f"{key}={ours[key]}" for key in compared]
    return lines


def _shared_sources(fingerprint: Fingerprint, other: Fingerprint) -> Fingerprint:
    """The main line, and the branches of the mixture's sources that the other fingerprint has too."""
    sources = {"", *map(outermost, other)}
    return {name: lines for name, lines in fingerprint.items() if outermost(name) in sources}


def outermost(branch: str) -> str:
    return branch.partition(BRANCH_SEPARATOR)[0]
