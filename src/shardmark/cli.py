"""The ``shardmark`` command. Whatever goes wrong, it prints one line and no traceback."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from datasets import load_dataset
from rich.console import Console
from rich.progress import track

from shardmark.checkpoint.encoding import parse_state
from shardmark.checkpoint.finding import find_state
from shardmark.checkpoint.state import State
from shardmark.dataset import StatefulIterableDataset
from shardmark.errors import printable
from shardmark.loader.loader import StatefulDataLoader
from shardmark.reports.explain import render, totals
from shardmark.testing import assert_resumes

app = typer.Typer(help="Look at saved states, and try a dataset before a run.", add_completion=False)
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(help="A state as JSON, or the folder of a checkpoint.")],
    as_json: AsJson = False,
) -> None:
    """Show where a run stands."""
    with _one_line_errors():
        _show(_describe(parse_state(find_state(path))), as_json)


@app.command()
def check(
    dataset: Annotated[str, typer.Argument(help="A dataset on the Hub, or a folder.")],
    name: Annotated[str | None, typer.Option(help="The dataset's configuration.")] = None,
    split: str = "train",
    steps: Annotated[int, typer.Option(min=1, help="Batches to read.")] = 200,
    batch_size: Annotated[int, typer.Option(min=1)] = 32,
    workers: Annotated[int, typer.Option(min=0)] = 0,
    buffer_size: Annotated[int, typer.Option(min=1)] = 1000,
    as_json: AsJson = False,
) -> None:
    """Print the plan, the measured rate and where the time goes, and prove a few resumes exact."""
    with _one_line_errors():
        if not Path(dataset).is_dir() and (Path(dataset).exists() or dataset.startswith((".", "/"))):
            raise ValueError(f"{dataset} is no folder.")
        try:
            stream = load_dataset(dataset, name, split=split, streaming=True)
        except StopIteration:
            raise ValueError(f"{dataset} has only empty files.") from None
        stream = stream.decode(False) if stream.features else stream  # stored bytes compare exactly

        def make_loader() -> StatefulDataLoader:
            data = StatefulIterableDataset(stream).shuffle(buffer_size=buffer_size)
            return StatefulDataLoader(data, batch_size, num_workers=workers, collate_fn=list)

        loader = make_loader()
        plan = loader._plan()
        console = Console(stderr=True)
        began = time.perf_counter()
        sizes = list(track(map(len, islice(loader, steps)), "Reading", steps, console=console, transient=True))
        seconds = time.perf_counter() - began
        if not sizes:
            raise ValueError(f"{dataset} has no rows in its {split} split.")
        cuts = sorted({1, len(sizes) // 2, len(sizes) - 1})
        with console.status("Resuming"):
            assert_resumes(make_loader, steps=steps, cuts=cuts)
        measured = {"rows": sum(sizes), "rows per second": round(sum(sizes) / seconds), "exact resumes at steps": cuts}
        profile = loader.profile()
        if as_json:
            _show(plan | measured | {"profile": profile, "verdict": profile.verdict}, as_json)
        else:
            typer.echo(f"{render(plan | measured)}\n\n{profile}")


def _describe(state: State) -> dict[str, Any]:
    counts = totals(state)
    report: dict[str, Any] = {key: counts.pop(key) for key in ("epoch", "step", "samples")}
    report |= {
        "lanes": state.lanes,
        "lanes with a cursor": len(state.cursors),
        "dry lanes": len(state.ends),
        "turn length": state.turn_length,
        "recipe": {name or "main": lines for name, lines in state.fingerprint.items()},
    }
    if progress := state.progress():
        report["progress"] = {name or "all": round(share, 4) for name, share in sorted(progress.items())}
    if schedule := state.weights:
        report["weights"] = {str(start): weights for start, weights in schedule}
    if commits := {content.commit for content in state.contents.values()} - {""}:
        report["commits"] = sorted(commits)
    return report | {"totals": counts}


def _show(report: dict[str, Any], as_json: bool) -> None:
    typer.echo(json.dumps(report, indent=2) if as_json else render(report))


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        typer.echo(f"shardmark: {printable(' '.join(str(error).split()) or type(error).__name__)}", err=True)
        raise typer.Exit(1) from None
