"""Where a loader's time goes, and what to do about it."""

from typing import NamedTuple

from shardmark import timing
from shardmark.errors import printable
from shardmark.runtime.notices import Reports

_HARMLESS_SHARE = 0.05  # of the loop's time
_ALWAYS_NAMED = (timing.FETCHING, timing.DECODING, timing.COLLATING, timing.MOVING, timing.WAITING_FOR_RANKS)
_MOST_LINES = 15


class Setup(NamedTuple):
    """What decides which remedies are left."""

    workers: int
    lanes: int | None = None  # of this rank, if the dataset has some
    lacks_cache: bool = False  # and has remote files
    has_slow_encoder: bool = False


class Profile(dict[str, float]):
    """The seconds in each step, over this rank's main process and its workers. It prints as a table.

    Attributes:
        verdict: One sentence: what holds training up, and the remedy.
        waiting_share: The part of the training loop's time in which it has waited for a batch other than the first.

    Example:
        ```python
        profile = loader.profile()
        metrics = {f"loader/{step}": seconds for step, seconds in profile.items()}
        ```
    """

    verdict = ""
    waiting_share = 0.0

    def __repr__(self) -> str:
        total, steps = sum(self.values()) or 1, list(self.items())
        if len(steps) > _MOST_LINES:
            steps[_MOST_LINES:] = [("all others", sum(seconds for _, seconds in steps[_MOST_LINES:]))]
        width = max(len(printable(name)) for name, _ in steps)
        lines = [f"{printable(name):{width}}  {seconds:9.2f}  {seconds / total:5.0%}" for name, seconds in steps]
        return "\n".join([f"{'step':{width}}    seconds  share", *lines, self.verdict])


def profile_of(reports: Reports, setup: Setup) -> Profile:
    own, of_workers = dict(reports.clock.seconds), dict(reports.workers_clock.seconds)
    names = dict.fromkeys([*_ALWAYS_NAMED, *own, *of_workers])
    names.pop(timing.WAITING_FOR_WORKERS, None)  # their own steps tell what for
    seconds = {name: max(0.0, own.get(name, 0) + of_workers.get(name, 0)) for name in names}
    profile = Profile(sorted(seconds.items(), key=lambda item: -item[1]))
    waited = max(0.0, reports.wait_seconds - reports.first_wait_seconds)
    profile.waiting_share = waited / (waited + reports.training_seconds) if waited else 0.0

    own.pop(timing.PLANNING, None)
    if not reports.training_seconds:
        profile.verdict = "Take some batches first."
    elif profile.waiting_share < _HARMLESS_SHARE:
        profile.verdict = f"Training waits for data {profile.waiting_share:.0%} of the time, so there is nothing to do."
    else:
        slowest = max(own, key=own.__getitem__)
        is_in_workers = slowest == timing.WAITING_FOR_WORKERS and bool(of_workers)
        slowest = max(of_workers, key=of_workers.__getitem__) if is_in_workers else slowest
        cause = slowest if slowest == timing.WAITING_FOR_RANKS else f"for {printable(slowest)}"
        remedy = _remedy(slowest, is_in_workers, setup)
        profile.verdict = f"Training waits for data {profile.waiting_share:.0%} of the time, mostly {cause}: {remedy}."
    return profile


def _remedy(slowest: str, is_in_workers: bool, setup: Setup) -> str:
    if slowest == timing.WAITING_FOR_RANKS:
        return "one of them is slower, and its own profile tells why"
    if slowest == timing.MOVING:
        return "make the samples smaller, or use fewer workers"
    if setup.workers and not is_in_workers:
        return "that runs in the main process, so move what you can of it into a map"
    has_idle_lanes = setup.lanes is None or setup.workers < setup.lanes
    more = "use more workers" if has_idle_lanes else "use more lanes, since each has a worker, and then more workers"
    if slowest == timing.FETCHING and setup.lacks_cache:
        return f"{more}, and keep the files in a cache with cache_dir="
    if slowest == "tokenize" and setup.has_slow_encoder:
        return f"install shardmark[fast] for a faster encoder, or {more}"
    return more
