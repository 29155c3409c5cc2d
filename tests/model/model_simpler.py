"""Makes a failing case simpler, for as long as it still fails."""

from dataclasses import replace

from model_cases import Cluster, Program, Steps
from model_steps import Mix, Tokenize


def simplest(case, still_fails):
    while simpler := next((each for each in _simpler_cases(case) if each != case and still_fails(each)), None):
        case = simpler
    return case


def _simpler_cases(case):
    yield replace(case, restarts=(), drop_last=False, epoch=0)
    for restarts in _with_one_less(case.restarts):
        yield replace(case, restarts=restarts)
    for cluster in _simpler_clusters(case.cluster):
        yield replace(case, cluster=cluster)
    for program in _simpler_programs(case.program):
        yield replace(case, program=program)
    for place, restart in enumerate(case.restarts):
        for cluster in _simpler_clusters(restart.cluster):
            yield replace(case, restarts=_with(case.restarts, place, replace(restart, cluster=cluster)))
    yield replace(case, drop_last=False)
    yield replace(case, epoch=0)


def _simpler_clusters(cluster):
    return [Cluster(), replace(cluster, workers=0), replace(cluster, has_group=False)]


def _simpler_programs(program):
    for branch in program.branches if program.combination else ():
        if not (branch.steps.recipe and program.steps.chain):
            steps = Steps(branch.steps.chain + program.steps.chain, branch.steps.recipe + program.steps.recipe)
            yield Program((replace(branch, steps=Steps()),), None, steps, program.lanes)
    for steps in _simpler_steps(program.steps, must_tokenize=False):
        yield replace(program, steps=steps)
    for place, branch in enumerate(program.branches):
        for simpler in _simpler_branches(branch, must_tokenize=isinstance(program.combination, Mix)):
            yield replace(program, branches=_with(program.branches, place, simpler))
    yield replace(program, lanes=None)


def _simpler_branches(branch, must_tokenize):
    for steps in _simpler_steps(branch.steps, must_tokenize):
        yield replace(branch, steps=steps)
    source = branch.source
    yield replace(branch, source=replace(source, format="parquet"))
    half = len(source.files) // 2
    for files in (source.files[:half], source.files[half:]):
        if files and files[0].rows:
            yield replace(branch, source=replace(source, files=files))


def _simpler_steps(steps, must_tokenize):
    for chain in _with_one_less(steps.chain):
        yield replace(steps, chain=chain)
    for place, step in enumerate(steps.recipe):
        is_needed = step == Tokenize() and (must_tokenize or place < len(steps.recipe) - 1)
        if not is_needed:
            yield replace(steps, recipe=steps.recipe[:place] + steps.recipe[place + 1 :])


def _with_one_less(items):
    return [items[:place] + items[place + 1 :] for place in range(len(items))]


def _with(items, place, item):
    return (*items[:place], item, *items[place + 1 :])
