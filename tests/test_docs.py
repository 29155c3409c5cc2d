"""The Python blocks of the manual run, and so do the notebooks."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import on_ranks, prose, recipe, saved, stream, take, write
from transformers import GPT2Config, GPT2LMHeadModel

import shardmark
from shardmark import StatefulDataLoader

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
CARD = "---\nconfigs:\n- config_name: sample-10BT\n  data_files: sample/*.parquet\n---\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.filterwarnings("ignore")
def test_the_code_of_a_page_runs(page, hub, gpt2, loaded_gpt2, tmp_path, monkeypatch):
    """The loopback Hub stands in for FineWeb-Edu. Pages may take these names for granted."""
    folder = write(hub.root / "HuggingFaceFW/fineweb-edu/sample", [150, 150], make=prose)
    (folder.parent / "README.md").write_text(CARD)
    data = recipe(folder).shuffle().tokenize(gpt2).pack(32, labels=True)
    names = {"stream": stream(folder), "web": recipe(folder), "code": recipe(folder), "data": data, "tokenizer": gpt2}
    take(loader := StatefulDataLoader(data, 32), 9)
    model = GPT2LMHeadModel(GPT2Config(n_positions=32, n_embd=8, n_layer=1, n_head=1))
    names |= {"state": saved(loader), "model": model}
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert on_ranks(1, lambda _: len([exec(compile(block, page.name, "exec"), names) for block in blocks])) == [
        len(blocks)
    ]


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


def test_the_public_names_are_documented():
    manual = (ROOT / "docs/api.md").read_text()
    members = [name for kind in (StatefulDataLoader, shardmark.StatefulIterableDataset) for name in vars(kind)]
    assert [name for name in [*shardmark.__all__, *members] if name[0] != "_" and f"`{name}" not in manual] == []
