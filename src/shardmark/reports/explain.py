"""The plan of a loader and its counts, for people to read."""

from collections.abc import Mapping
from typing import Any

from shardmark.checkpoint.state import State
from shardmark.errors import printable
from shardmark.reports.memory import MemoryPlan
from shardmark.reports.mixture import plan_mixture
from shardmark.runtime.adapter import Settings
from shardmark.runtime.lookup import UNNAMED
from shardmark.runtime.recipe import Recipe
from shardmark.sources.source import Source

_MOST_SOURCES = 3
_MOST_SHARES = 10
_RESUME = {
    "seeking": "seeks to {places} places in the files for each lane, and reads its last shuffle buffer again",
    "decompressing": "decompresses {places} files for each lane, and reads its last shuffle buffer again",
    "replaying": "replays {places} shards for each lane from their starts",
}


def stream(recipe: Recipe, state: State, settings: Settings, lanes: list[int], steps: int) -> dict[str, Any]:
    """The plan of a rank that reads these lanes. It reads one piece of each source, to learn the size of its rows."""
    sources = {}
    workers = max(1, settings.num_workers)
    memory = MemoryPlan(recipe, lanes, workers)
    for use in memory.uses:
        stages = state.fingerprint.get(use.name, [])[1:]
        sources[use.name or UNNAMED] = _source_plan(use.source, stages, use.places, use.lane.count)
    reads = max(1.0, *(use.count_reads(settings.rank.world_size) for use in memory.uses))
    plan: dict[str, Any] = {"sources": sources}
    if all(use.branch for use in recipe.uses):
        plan["stages"] = state.fingerprint[""]
    plan |= plan_mixture(recipe, state, steps * settings.batch_size * settings.rank.world_size, steps)
    for _, node in recipe.root.nodes():
        for heading, text in node.explained().items():
            plan[heading] = sorted({*plan.get(heading, ()), text})
    counts = state.lane_counts()
    behind = sum(counts[lane] - (state.cursors[lane].count if lane in state.cursors else 0) for lane in lanes)
    return plan | {
        "endless": recipe.root.endless,
        "lanes": state.lanes,
        "turn length": state.turn_length,
        "ranks": settings.rank.world_size,
        "lanes per rank": len(lanes),
        "lanes per worker": -(-len(lanes) // workers),
        "repeated reads (1 is none)": round(reads, 2),
        "expected memory per rank (MB)": round(memory.expected_bytes() / 1e6, 1),
        "samples to fast-forward at a resume": behind + state.position - state.known,
    }


def totals(state: State) -> dict[str, float]:
    counts: dict[str, float] = {"epoch": state.epoch, "step": state.step, "samples": state.position}
    by_source = state.totals()
    for key in ("rows", "tokens", "labelled_tokens", "skipped_rows", "skipped_files", "overlong_rows"):
        counts[key] = sum(getattr(each, key) for each in by_source.values())
    counts["dropped_tokens"] = state.count_dropped_tokens()
    for name, each in sorted(by_source.items()):
        counts |= {f"{key}/{name or UNNAMED}": getattr(each, key) for key in ("rows", "tokens", "passes")}
    return counts


def condensed(plan: Mapping[str, Any]) -> dict[str, Any]:
    """So that it fits a screen: of many sources, those that are read alike share a line."""
    short = dict(plan)
    if len(sources := plan.get("sources", {})) > _MOST_SOURCES:
        alike: dict[tuple[str, str], list[str]] = {}
        for name, source in sources.items():
            alike.setdefault((source["format"], source["read by"]), []).append(name)
        short["sources"] = {_some_of(names): _summary([sources[name] for name in names]) for names in alike.values()}
    for heading, shares in plan.items():
        if heading.startswith("mixture") and len(shares) > _MOST_SHARES:
            shown = sorted(shares, key=lambda name: -shares[name].passes)[: _MOST_SHARES - 1]
            rest = sum(share.share for name, share in shares.items() if name not in shown)
            others = {f"{len(shares) - len(shown)} others": f"{rest:.1%} together, and no more passes than those"}
            short[heading] = {name: shares[name] for name in shown} | others
    return short


def _some_of(names: list[str]) -> str:
    return ", ".join(name[:20] for name in names[:2]) + f" and {len(names) - 2} more" * (len(names) > 2)


def _summary(sources: list[dict[str, Any]]) -> str:
    files, nbytes = (sum(source[key] for source in sources) for key in ("files", "bytes"))
    lanes = ", ".join(map(str, sorted({source["lanes that read it"] for source in sources})))
    first = sources[0]
    size = f"{files:,} {first['format']} files of {nbytes / 1e6:,.0f} MB"
    return f"{size}; read by: {first['read by']}; lanes that read it: {lanes}"


def render(plan: Mapping[str, Any], indent: str = "") -> str:
    lines = []
    for key, value in plan.items():
        if isinstance(value, Mapping):
            lines += [printable(f"{indent}{key}:"), render(value, indent + "  ")]
        else:
            text = "; ".join(map(str, value)) if isinstance(value, list) else value
            lines.append(printable(f"{indent}{key}: {text}"))
    return "\n".join(filter(None, lines))


def _source_plan(source: Source, stages: list[str], places: int, teams: int) -> dict[str, Any]:
    reader = source.reader
    return {
        "format": reader.kind,
        "files": len(reader.files),
        "bytes": sum(file.size for file in reader.files),
        "read by": reader.access(),
        "lanes that read it": teams,
        "stages": stages,
        "resume": _RESUME[reader.access()].format(places=places),
    }
