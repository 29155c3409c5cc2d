"""The wheel, the sdist and a git URL, installed outside the checkout."""

import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import write

ROOT = Path(__file__).parent.parent
USE = """
import importlib, json, sys, datasets, shardmark
assert shardmark.__file__.startswith(sys.prefix)

def make():
    stream = datasets.load_dataset(sys.argv[1], split="train", streaming=True)
    return shardmark.StatefulDataLoader(stream, 4, shuffle=True, num_workers=2)

first, second = make(), make()
head = next(iter(first))["id"].tolist()
second.load_state_dict(json.loads(json.dumps(first.state_dict())))
assert sorted(head + [i for batch in second for i in batch["id"].tolist()]) == list(range(90))
for extra in ("accelerate", "transformers", "lightning"):
    try:
        importlib.import_module(f"shardmark.integrations.{extra}")
    except ImportError as error:
        print(error)
from shardmark.cli import app
app(["--help"])
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl")), next(folder.glob("*.tar.gz"))


def required(name, extras, found):
    """The installed distributions that an install with no extras would bring."""
    for requirement in map(Requirement, metadata.requires(name) or []):
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
        if wanted and key not in found:
            found.add(key)
            required(*key, found)
    return found


def test_the_archives_carry_types_and_the_licence(built):
    with zipfile.ZipFile(built[0]) as wheel, tarfile.open(built[1]) as sdist:
        for names in (wheel.namelist(), sdist.getnames()):
            assert {"py.typed", "LICENSE"} <= {Path(name).name for name in names}
        [described] = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        assert b"License-Expression: Apache-2.0" in wheel.read(described)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_without_extras_streams_and_resumes(built, tmp_path, source):
    """The new environment has only the declared dependencies, linked from this one to spare the downloads."""
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no checkout")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python, [site] = tmp_path / "env/bin/python", (tmp_path / "env/lib").glob("*/site-packages")
    for name in {name for name, _ in required("shardmark", (), set())}:
        distribution = metadata.distribution(name)
        tops = {Path(*file.parts[: 2 if file.parts[0] == "backports" else 1]) for file in distribution.files}
        for top in tops - {Path(".."), Path("__pycache__")}:
            (site / top).parent.mkdir(exist_ok=True)
            (site / top).exists() or (site / top).symlink_to(distribution.locate_file(top))
    package = built[0] if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    told = run(python, "-c", USE, write(tmp_path / "data", [60, 30], "jsonl.zst"), cwd=tmp_path)
    assert [f"shardmark[{extra}]" in told for extra in ("accelerate", "transformers", "lightning")] == [True] * 3
    assert "inspect" in told
