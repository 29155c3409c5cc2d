"""Writes the manual's API page from the docstrings, as plain Markdown that can be read in a clone.

python tools/api_page.py
"""

import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "api.md"
SECTIONS = {
    "Loading": ["StatefulDataLoader"],
    "Recipes": ["StatefulIterableDataset", "mix", "load_tokens", "load_once"],
    "States, reports and errors": [
        *("merge_states", "ChangeReport", "Profile", "Origin", "DataError", "StateMismatchError"),
        "testing.assert_resumes",
    ],
    "Integrations": [
        "integrations.accelerate.data_rank",
        "integrations.transformers.ResumableTrainer",
        "integrations.transformers.ResumableTrainerMixin",
        "integrations.lightning.ResumableDataModule",
    ],
}
WITH_MEMBERS = ("StatefulDataLoader", "StatefulIterableDataset")
OPENING = """\
<!-- `make api` writes this page from the docstrings. Edit those. -->
# API

These are all the public names. `help()` shows the same texts, with the types.

In the examples, `stream` comes from `load_dataset(..., streaming=True)` and has the columns `id` and `text`. `web` and
`code` are `StatefulIterableDataset(stream)`, `data` is a packed recipe, `loader` is a loader of that, and `state` is
one that it has saved."""
ENDING = """\
### ResumableDataLoader

See [torchtitan](../guides/torchtitan.md).

## The command

`shardmark inspect PATH` shows where a run stands, with the progress of each source. It takes a state as JSON, a torch
file that holds one, or the folder of a Trainer, accelerate or distributed checkpoint. Nothing in a file is run or
imported.

`shardmark check DATASET` reads a Hub dataset or a folder. It prints how that is read, the rate and the profile, and
proves three resumes exact.

Both take `--json`. `--help` lists the rest."""


def find(path):
    """The object at a dotted path within the package."""
    module, _, names = re.fullmatch(r"((?:integrations\.\w+|testing)?)(\.?)(.*)", path).groups()
    found = import_module(f"shardmark.{module}".rstrip("."))
    for name in names.split("."):
        found = getattr(found, name)
    return found


def call_of(name, value):
    """How it is called, without the types. Records and errors are not made by users, so they only have a name."""
    function = vars(value).get("__init__") if inspect.isclass(value) else value
    if not inspect.isfunction(function) or "Attributes:" in value.__doc__.partition("Args:")[0]:
        return name
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return textwrap.fill(f"{name}{signature}", 100, subsequent_indent="    ")


def as_markdown(docstring):
    """The sections of a docstring become lists, and its example a plain block of code."""
    opening, *sections = re.split(r"^(\w+):\n", inspect.cleandoc(docstring), flags=re.MULTILINE)
    parts = [opening.strip()]
    for title, indented in zip(sections[::2], sections[1::2]):
        body = textwrap.dedent(indented).strip()
        if title == "Example":
            parts.append(body.replace("```python", "```py"))
        else:
            entries = re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.MULTILINE)
            parts.append(f"**{title}**\n\n{entries}".replace("**Args**", "**Arguments**"))
    return "\n\n".join(parts)


def entry(level, name, full_name, value):
    return f"{'#' * level} {name}\n\n```text\n{call_of(full_name, value)}\n```\n\n{as_markdown(value.__doc__)}"


def entries_of(path):
    value = find(path)
    yield entry(3, value.__qualname__, f"shardmark.{path}", value)
    for name, member in vars(value).items() if path in WITH_MEMBERS else ():
        if not name.startswith("_"):
            owner = "loader" if path == "StatefulDataLoader" else "recipe"
            yield entry(4, name, f"{owner}.{name}", member)


def page():
    parts = [OPENING]
    for title, paths in SECTIONS.items():
        parts += [f"## {title}", *(text for path in paths for text in entries_of(path))]
    return "\n\n".join([*parts, ENDING]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
