"""The Python blocks of the manual run, and so do the notebooks."""

import ast
import inspect
import json
import logging
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import textwrap
from importlib import import_module
from itertools import islice
from pathlib import Path

import datasets
import nbformat
import numpy as np
import pytest
from accelerate import Accelerator
from nbclient import NotebookClient
from support import on_ranks, prose, recipe, saved, stream, take, write
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
from trl import SFTTrainer

import shardmark
import shardmark.testing
from shardmark import StatefulDataLoader

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
CARD = "---\nconfigs:\n- config_name: {}\n  data_files: sample/*.parquet\n---\n"
TEXTS = {"HuggingFaceTB/finemath": "finemath-4plus", "HuggingFaceFW/fineweb-edu": "sample-10BT"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.filterwarnings("ignore")
def test_the_code_of_a_page_runs(page, names, request):
    """A guide and the README take nothing for granted, so that their code can be copied."""
    if page.stem == "torchtitan":
        request.getfixturevalue("titan")
    blocks = code_in(page.read_text())
    names = {} if page.parent.name == "guides" or page.name == "README.md" else names
    assert on_ranks(1, lambda _: len([exec(compile(block, page.name, "exec"), names) for block in blocks])) == [
        len(blocks)
    ]


def code_in(text):
    return [textwrap.dedent(block) for block in re.findall(r"```python\n(.*?) *```", text, re.DOTALL)]


def write_chats(path):
    turns = [[("user", f"Count to {last}."), ("assistant", str(list(range(last))))] for last in range(60)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(json.dumps, chats)))


@pytest.fixture
def names(hub, gpt2, loaded_gpt2, tmp_path, monkeypatch):
    """What the manual takes for granted. The loopback Hub stands in for the datasets that it names."""
    for repo, subset in TEXTS.items():
        folder = write(hub.root / repo / "sample", [150, 150], make=prose)
        (folder.parent / "README.md").write_text(CARD.format(subset))
    write_chats(hub.root / "HuggingFaceTB/smol-smoltalk/train.jsonl")
    (tmp_path / "tokens").mkdir()
    np.arange(50_000, 50_257, dtype="uint16").tofile(tmp_path / "tokens/part.bin")
    data = recipe(folder).shuffle().tokenize(gpt2).pack(32, labels=True)
    names = {"stream": stream(folder), "web": recipe(folder), "code": recipe(folder), "data": data, "tokenizer": gpt2}
    take(loader := StatefulDataLoader(data, 32), 9)
    model = GPT2LMHeadModel(GPT2Config(n_positions=32, n_embd=8, n_layer=1, n_head=1))
    names |= {"state": saved(loader), "model": model}
    monkeypatch.chdir(tmp_path)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_runs_and_is_committed_with_its_plot(path, tmp_path):
    def plots(notebook):
        return sum(
            "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
        )

    notebook = nbformat.read(path, 4)
    committed = plots(notebook)
    NotebookClient(notebook, timeout=150, resources={"metadata": {"path": tmp_path}}).execute()
    assert plots(notebook) == committed > 0


def test_the_api_page_has_the_present_docstrings():
    tool = runpy.run_path(str(ROOT / "tools/api_page.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "Run make api."


def public_objects():
    integrations = [
        import_module(f"shardmark.integrations.{name}") for name in ("accelerate", "lightning", "transformers")
    ]
    for module in (shardmark, shardmark.testing, *integrations):
        for name in module.__all__:
            assert f"```text\n{module.__name__}.{name}" in (ROOT / "docs/reference/api.md").read_text()
            yield getattr(module, name)
    for kind in (StatefulDataLoader, shardmark.StatefulIterableDataset):
        yield from (getattr(member, "fget", member) for name, member in vars(kind).items() if name[0] != "_")


@pytest.mark.filterwarnings("ignore")
def test_each_public_name_has_its_arguments_and_an_example_that_runs(names):
    objects = list(public_objects())
    names |= {each.__name__: each for each in objects if "." not in each.__qualname__}
    names |= {"datasets": datasets, "load_dataset": datasets.load_dataset, "Accelerator": Accelerator}
    names |= {"SFTTrainer": SFTTrainer, "TrainingArguments": TrainingArguments}

    def run(rank):
        for each in objects:
            function = vars(each).get("__init__", lambda: None) if inspect.isclass(each) else each
            assert [name for name in inspect.signature(function).parameters if f"{name}:" not in each.__doc__] in (
                [],
                ["self"],
            )
            [example] = code_in(each.__doc__)
            exec(example, names | {"loader": StatefulDataLoader(names["data"], 32)})
        return len(objects)

    assert on_ranks(1, run)[0] > 40


def texts_in_the_source():
    """Each string but the docstrings, with … for what is put into it."""
    for path in (ROOT / "src").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        inner = {node.value for node in nodes if isinstance(node, ast.Expr)}
        inner |= {
            part for node in nodes if isinstance(node, ast.JoinedStr) for part in ast.walk(node) if part is not node
        }
        for node in (node for node in nodes if node not in inner and isinstance(node, ast.JoinedStr | ast.Constant)):
            parts = getattr(node, "values", [node])
            yield path.name, "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)


def test_troubleshooting_has_each_message_and_no_other():
    rows = [line.split(" | ")[0] for line in (ROOT / "docs/reference/troubleshooting.md").read_text().splitlines()]
    keys = [key for row in rows if row.startswith("| `") for key in re.findall("`(.*?)`", row)]
    texts = list(texts_in_the_source())
    assert [key for key in keys if not any(key in text for _, text in texts)] == []
    sentences = [text for file, text in texts if text.endswith(".") and file not in ("cli.py", "testing.py")]
    messages = [text for text in sentences if len(text.split()) > 5 and not re.search(" must (not )?be ", text)]
    assert [text for text in messages if not any(key in text for key in keys)] == []


@pytest.mark.timeout(400)
def test_the_tutorial_goes_as_it_says(tmp_path, user_env, loaded_gpt2, monkeypatch, capfd):
    page = (ROOT / "docs/tutorial.md").read_text()
    (tmp_path / "train.py").write_text(code_in(page)[0])
    folder = write(tmp_path / "data", [900, 70, 300], make=prose)
    first, look, again, on_two, refused, changed = (
        block.replace("HuggingFaceFW/fineweb-edu sample-10BT", str(folder)).split()
        for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    )
    path = f"{Path(sys.executable).parent}:{user_env['PATH']}"
    options = {"cwd": tmp_path, "env": user_env | {"PATH": path}, "text": True, "stdout": subprocess.PIPE}

    def run(command, steps=None):
        """A plain start of the script is a fork of this process, which spares it the imports."""
        command = command + (["--steps", str(steps)] if steps else [])
        if command[0] != "python":
            done = subprocess.run(command, stderr=subprocess.STDOUT, **options)
            return done.returncode, done.stdout
        monkeypatch.setattr(sys, "argv", command[1:])
        process = multiprocessing.get_context("fork").Process(target=run_script, args=(command[1],))
        process.start()
        process.join()
        return process.exitcode, "".join(capfd.readouterr())

    def run_script(name):
        os.chdir(tmp_path)
        logging.getLogger().handlers.clear()  # pytest's, so that the log is printed as in a program that sets up none
        runpy.run_path(name, run_name="__main__")

    with subprocess.Popen(first, **options) as trainer:
        seen = list(islice(trainer.stdout, 15))
        trainer.kill()
    assert "step: 10" in run(look)[1]
    assert "".join(seen[10:]) in run(again, 15)[1]
    assert seen[14][:7] in run(on_two, 20)[1]
    assert "pack(128" in run(refused, 21)[1].partition("StateMismatchError")[2]
    code, told = run(changed, 21)
    assert code == 0 and "rows come again" in told and "step 21" in told
