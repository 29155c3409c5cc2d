"""The plan of a loader and its counts, for people to read."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from shardmark.errors import printable
from shardmark.host import Host
from shardmark.lanes import UNNAMED, Recipe
from shardmark.node import Lane, Node, Shuffling
from shardmark.order import consumed
from shardmark.sources.source import Source
from shardmark.stages.shuffle import Shuffle
from shardmark.stages.tokenize import Tokenize
from shardmark.state import State

_RESUME = {
    "seeking": "seeks, and reads again one window and {places} pieces of files a lane",
    "decompressing": "decompresses {places} files a lane up to their offsets, unparsed, and reads again one window",
    "replaying": "replays {places} shards a lane from their starts",
}


def stream(recipe: Recipe, state: State, world_size: int, lanes: list[int], workers: int) -> dict[str, Any]:
    """Reads one piece of each source, to learn the size of its rows."""
    sources, memory = {}, 0
    with closing(Host([], recipe.locate)) as host:
        for number, ((name, source), shuffling) in enumerate(zip(recipe.sources, _shufflings(recipe.root))):
            lane = Lane(host, 0, state.lanes, state.run, recipe.seed, (0,), name, number, shuffling=shuffling)
            places = len(source.deal(lane).places(0))
            piece, row = source.sample(lane)
            memory += len(lanes) * (2 * places * piece + row * (shuffling.buffer_size if shuffling else 0))
            sources[name or UNNAMED] = {
                "format": source.kind,
                "files": len(source.files),
                "bytes": sum(file.size for file in source.files),
                "read by": source.access(),
                "stages": state.fingerprint[name][1:],
                "resume": _RESUME[source.access()].format(places=places),
            }
    counts = consumed(range(state.lanes), state.run, state.ends, state.known)
    forward = sum(counts[lane] - (state.cursors[lane].count if lane in state.cursors else 0) for lane in lanes)
    encoders = sorted({node.encoder.name for _, node in recipe.root.nodes() if isinstance(node, Tokenize)})
    return {
        "sources": sources,
        **({} if "" in dict(recipe.sources) else {"stages": state.fingerprint[""]}),
        **({"encoders": encoders} if encoders else {}),
        "endless": recipe.root.endless,
        "lanes": state.lanes,
        "run length": state.run,
        "ranks": world_size,
        "lanes per rank": len(lanes),
        "lanes per worker": -(-len(lanes) // max(1, workers)),
        "repeated reads (1 is none)": round(len(lanes) * world_size / state.lanes, 2),
        "expected memory per rank (MB)": round(memory / 1e6, 1),
        "samples to fast-forward at a resume": forward + state.position - state.known,
    }


def totals(state: State) -> dict[str, float]:
    counts: dict[str, float] = {"epoch": state.epoch, "step": state.step, "samples": state.position}
    by_source = state.totals()
    for key in ("rows", "tokens", "skipped_rows", "skipped_files"):
        counts[key] = sum(getattr(each, key) for each in by_source.values())
    for name, each in sorted(by_source.items()):
        counts |= {f"{key}/{name or UNNAMED}": getattr(each, key) for key in ("rows", "tokens", "passes")}
    return counts


def render(plan: Mapping[str, Any], indent: str = "") -> str:
    lines = []
    for key, value in plan.items():
        if isinstance(value, Mapping):
            lines += [printable(f"{indent}{key}:"), render(value, indent + "  ")]
        else:
            text = "; ".join(map(str, value)) if isinstance(value, list) else value
            lines.append(printable(f"{indent}{key}: {text}"))
    return "\n".join(filter(None, lines))


def _shufflings(node: Node, above: Shuffling | None = None) -> list[Shuffling | None]:
    """For each source, the nearest shuffle above it."""
    if isinstance(node, Source):
        return [above]
    above = node.shuffling if isinstance(node, Shuffle) else above
    return [found for child in node.inputs().values() for found in _shufflings(child, above)]
