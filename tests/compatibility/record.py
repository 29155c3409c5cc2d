"""Records what a commit does, as the fixtures of the state format that it writes.

python tests/compatibility/record.py COMMIT

The commit is unpacked with ``git archive`` and runs the cases itself. A case that is already recorded is left alone.
"""

import inspect
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PUBLIC_MODULES = ["", ".testing", ".integrations.accelerate", ".integrations.lightning", ".integrations.transformers"]


def signatures():
    """The parameters of each public function, class and method, and of the commands."""
    from shardmark import cli

    public = {f"shardmark {each.callback.__name__}": each.callback for each in cli.app.registered_commands}
    for module in (import_module(f"shardmark{name}") for name in PUBLIC_MODULES):
        for name in module.__all__:
            value = public[f"{module.__name__}.{name}"] = getattr(module, name)
            ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("shardmark")]
            members = {member for kind in ours for member in vars(kind) if not member.startswith("_")}
            public |= {f"{module.__name__}.{name}.{member}": getattr(value, member) for member in sorted(members)}
    return {name: _parameters(value) for name, value in public.items()}


def _parameters(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # an attribute, or an exception that takes any arguments
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in parameters
    ]


def cuts(states):
    """After the first step, at two places further on, at the first epoch's last batch, and near the end."""
    epoch = sum(state["epoch"] == states[0]["epoch"] for state in states)
    return sorted({1, epoch // 3, epoch * 3 // 4, epoch, len(states) - 5} - {len(states)})


def record(commit):
    sys.path.append(str(HERE.parent))
    import conftest  # noqa: F401  (keeps datasets off the network)
    from recorded_cases import CASES, Sources, run
    from seeded_files import Corpus

    import shardmark

    assert not Path(shardmark.__file__).is_relative_to(ROOT)
    warnings.simplefilter("ignore")
    logging.disable()  # some cases skip rows
    folder = HERE / f"format-{shardmark.StatefulDataLoader([]).state_dict()['format']}"
    folder.mkdir(exist_ok=True)
    if not (folder / "signatures.json").exists():
        lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in signatures().items())
        (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    known = recorded(folder)
    with tempfile.TemporaryDirectory() as scratch, (folder / "runs.jsonl").open("a") as file:
        for name, case in CASES.items():
            if name not in known:
                trace = run(case, Sources(Corpus(scratch)))
                saved = {cut: [trace.states[cut - 1], trace.counts[cut - 1]] for cut in cuts(trace.states)}
                entry = {"case": name, "commit": commit, "batches": " ".join(trace.batches), "cuts": saved}
                print(json.dumps(entry), file=file, flush=True)
                print(f"{name}: {len(trace.batches)} steps, cut at {list(saved)}")


def recorded(folder):
    path = folder / "runs.jsonl"
    entries = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {entry["case"]: entry for entry in entries}


def main(commit):
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        environment = os.environ | {"PYTHONPATH": f"{tree}/src"}
        program = f"import record; record.record({commit!r})"
        subprocess.run([sys.executable, "-c", program], cwd=HERE, env=environment, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
