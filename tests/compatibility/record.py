"""Records what a commit does, as the fixtures of the state format that it writes.

python tests/compatibility/record.py COMMIT

The commit is unpacked with ``git archive`` and runs the cases itself. A case that is already recorded is left alone.
For states that no longer go on in their own order, it also records which rows were delivered and which were to come.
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

import torch

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PUBLIC_MODULES = ["", ".testing", ".integrations.accelerate", ".integrations.lightning", ".integrations.transformers"]
ORDER_1_IN_FORMAT_2 = [
    *("parquet", "csv", "pack", "exclude", "apply", "batch_by_length", "mix by tokens", "mix retiring"),
    *("reweighted buffered", "changed length", "changed shuffle", "changed files", "changed into a mixture"),
]
"""The release of format 2 could be asked for order 1. These cases are recorded in that order too."""


RECORDED_WITH_FAULTS = ["with_indices", "pack long", "large take", "shared streams", "large streams shared"]
"""In format 2 these had wrong indices, dropped tokens, had a holdout of each lane, or had lanes far from equal."""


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
    has_successor = known and folder != max(HERE.glob("format-*"))  # its release may not run the later cases
    with tempfile.TemporaryDirectory() as scratch, (folder / "runs.jsonl").open("a") as file:
        for name, case in CASES.items():
            if name not in known and not has_successor:
                torch.manual_seed(0)  # as before each test, since an unseeded loader follows it
                trace = run(case, Sources(Corpus(scratch)))
                saved = {cut: [trace.states[cut - 1], trace.counts[cut - 1]] for cut in cuts(trace.states)}
                entry = {"case": name, "commit": commit, "batches": " ".join(trace.batches), "cuts": saved}
                print(json.dumps(entry), file=file, flush=True)
                print(f"{name}: {len(trace.batches)} steps, cut at {list(saved)}")
    record_rows(commit, folder)


def is_migrated(folder, name):
    """Whether the states of a recorded run go on in another order than they were saved in."""
    from recorded_cases import FAULTY_IN_FORMAT_2, OTHER_DATASETS

    if folder.name == "format-1":
        return name not in OTHER_DATASETS or name.startswith("alone")
    is_faulty = name in (*FAULTY_IN_FORMAT_2, *RECORDED_WITH_FAULTS)
    return folder.name == "format-2" and (name.startswith("changed ") or is_faulty)


def record_rows(commit, folder):
    from recorded_cases import CASES, Sources
    from seeded_files import Corpus

    runs = recorded(folder)
    wanted = [(name, {}) for name in runs if is_migrated(folder, name)]
    wanted += [(name, {"order": 1}) for name in ORDER_1_IN_FORMAT_2 if folder.name == "format-2"]
    known = [(entry["case"], entry["options"]) for entry in recorded_rows(folder)]
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in (each for each in wanted if each not in known):
            sources = Sources(Corpus(scratch), **options)
            rows = _rows_at_cuts(CASES[name], sources, None if options else runs[name])
            with (folder / "rows.jsonl").open("a") as file:
                print(json.dumps({"case": name, "commit": commit, "options": options} | rows), file=file)
            print(f"{name} {options}: rows at {list(rows['cuts'])}", flush=True)


def _rows_at_cuts(case, sources, entry):
    """``entry`` is the recorded run. If there is none, the states are recorded here."""
    from recorded_cases import run
    from rows_to_come import dump_rows, open_at, rows_of_step, rows_still_to_come

    trace = run(case, sources, rows_of=rows_of_step)
    assert entry is None or trace.batches == entry["batches"].split()
    is_endless = "repeat(None)" in trace.states[0]["detail"]
    found = {}
    for cut in map(int, entry["cuts"] if entry else cuts(trace.states)):
        state = entry["cuts"][str(cut)][0] if entry else trace.states[cut - 1]
        steps = [rows for rows, each in zip(trace.rows[:cut], trace.states) if each["epoch"] == state["epoch"]]
        earlier_steps = trace.earlier_rows if state["epoch"] == trace.states[0]["epoch"] else []
        delivered = {row for rows in earlier_steps + steps for row in rows}
        if trace.states[-1]["epoch"] > state["epoch"]:  # the first release cannot resume all of its own states
            later = zip(trace.rows[cut:], trace.states[cut:])
            to_come = [row for rows, each in later if each["epoch"] == state["epoch"] for row in rows]
        else:
            to_come = rows_still_to_come(open_at(case, sources, state), delivered, is_endless)
        found[cut] = {"delivered": dump_rows(delivered), "to come": dump_rows(to_come)}
        found[cut] |= {} if entry else {"state": state}
    return {"is endless": is_endless, "cuts": found}


def recorded(folder):
    return {entry["case"]: entry for entry in _entries(folder / "runs.jsonl")}


def recorded_rows(folder):
    return _entries(folder / "rows.jsonl")


def _entries(path):
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def main(commit):
    with tempfile.TemporaryDirectory() as tree:
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        environment = os.environ | {"PYTHONPATH": f"{tree}/src"}
        program = f"import record; record.record({commit!r})"
        subprocess.run([sys.executable, "-c", program], cwd=HERE, env=environment, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
