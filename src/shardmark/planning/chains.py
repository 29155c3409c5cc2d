"""Writes down how a recipe is arranged, and after a change of recipe arranges it as the state says.

A *chain* is a branch from its source upwards. After a change it keeps the lower part of the old arrangement.
"""

import re

from msgspec.structs import replace

from shardmark.checkpoint.chain import Above, Chain, Link, Shuffling
from shardmark.checkpoint.cursor import require
from shardmark.checkpoint.state import State
from shardmark.pipeline.node import AnyNode, BlockStage, SingleInput
from shardmark.planning import order2
from shardmark.stages.continued import ReadAsBefore, SeedAsBefore
from shardmark.stages.deal_out import DealOut
from shardmark.stages.mix import Mix
from shardmark.stages.repeat import Repeat
from shardmark.stages.shuffle import Shuffle

AnyStage = SingleInput[object]
_SHUFFLE = re.compile(r"shuffle\(seed=(\d+), buffer_size=([1-9]\d*), spread=([1-9]\d*|None)\)")


def split(node: AnyNode) -> tuple[AnyNode, list[AnyStage]]:
    """The bottom of a branch, and the stages from there upwards."""
    stages: list[AnyStage] = []
    while isinstance(node, SingleInput) and not order2.is_bottom(node):
        stages.insert(0, node)
        node = node.parent
    return node, stages


def branches(root: AnyNode) -> dict[str, AnyNode]:
    """The main line, and the sources of a mixture on it."""
    bottom, _ = split(root)
    return {"": root} | (bottom.sources if isinstance(bottom, Mix) else {})


def describe(root: AnyNode, decisions: order2.Decisions) -> dict[str, Chain]:
    """Of a tree that ``order2.arrange`` has made."""
    return {name: _describe(node, decisions.bottoms[name]) for name, node in branches(root).items()}


def links_of(stages: list[AnyStage]) -> tuple[Link, ...]:
    return tuple(_link(stage) for stage in stages if not isinstance(stage, BlockStage))


def shuffling_of(link: Link) -> Shuffling | None:
    found = _SHUFFLE.fullmatch(link.label)
    return found and Shuffling(int(found[1]), int(found[2]), None if found[3] == "None" else int(found[3]))


def build(root: AnyNode, state: State, decisions: order2.Decisions) -> AnyNode:
    """The tree that a state with a new start runs. A source that has joined since gets a chain of its own."""
    bottom, stages = split(root)
    chain = state.chains[""]
    if not isinstance(bottom, Mix):
        return _build_branch(root, chain, state, decisions)
    inputs = {}
    for name, node in bottom.sources.items():
        if name in state.chains:
            inputs[name] = _build_branch(node, state.chains[name], state, decisions)
        elif state.order == 1:
            inputs[name] = node
        else:  # under a name that no earlier decision has
            above = replace(
                chain.bottom, branch=f"{name} after {state.changes}", feeds_shuffle=False, feeds_samples=False
            )
            inputs[name] = order2.arrange(node, above, decisions)
            if decisions.are_final:
                state.chains = state.chains | {name: _describe(inputs[name], decisions.bottoms[above.branch])}
    return stack(ReadAsBefore(bottom.with_inputs(inputs), chain.bottom.shuffling), stages, chain)


def stack(node: AnyNode, stages: list[AnyStage], chain: Chain) -> AnyNode:
    """Put a chain's links on a node, and a recipe's stages among them in their order."""
    waiting = [stage for stage in stages if not isinstance(stage, Repeat)]
    held_back: list[AnyStage] = []
    for index, link in enumerate(chain.links):
        while link.kind != "deal" and waiting and isinstance(waiting[0], BlockStage):
            held_back.append(waiting.pop(0))
        if not count_up_to_deal(chain.links[index:]):  # as in order 2, block stages come after such a deal
            node, held_back = _put_on(node, held_back), []
        if link.kind == "stage":
            require(waiting and waiting[0].label == link.label, "its chains do not fit its recipe")
            node = waiting.pop(0).with_parent(node)
        else:
            node = _make(node, link)
    require(all(isinstance(stage, BlockStage) for stage in waiting), "its chains do not fit its recipe")
    node = _put_on(node, held_back + waiting)
    return node if chain.key is None else SeedAsBefore(node, chain.key)


def _build_branch(root: AnyNode, chain: Chain, state: State, decisions: order2.Decisions) -> AnyNode:
    bottom, stages = split(root)
    if state.order > 1:
        bottom = order2.arrange_inputs(bottom, chain.bottom, decisions)
    return stack(ReadAsBefore(bottom, chain.bottom.shuffling), stages, chain)


def _describe(node: AnyNode, bottom: Above) -> Chain:
    return Chain(bottom, links_of(split(node)[1]))


def _link(stage: AnyStage) -> Link:
    if isinstance(stage, DealOut):
        return Link("deal", "", stage.teams, stage.by_runs)
    if isinstance(stage, Repeat):
        return Link("repeat", "", stage.times)
    return Link("stage", stage.label)


def _make(node: AnyNode, link: Link) -> AnyNode:
    if link.kind == "repeat":
        return Repeat(node, link.count, came_late=link.flag)
    if link.kind == "deal":
        return DealOut(node, link.count or 1, by_runs=link.flag)
    shuffling = shuffling_of(link)
    require(shuffling, "its chains have a shuffle without settings")
    assert shuffling
    return Shuffle(node, shuffling)


def count_up_to_deal(links: tuple[Link, ...]) -> int:
    """The number of links up to and with a deal, if only shuffles and repeats come before it. Or else 0."""
    for count, link in enumerate(links, 1):
        if link.kind == "deal":
            return count
        if link.kind != "repeat" and not shuffling_of(link):
            break
    return 0


def _put_on(node: AnyNode, stages: list[AnyStage]) -> AnyNode:
    for stage in stages:
        node = stage.with_parent(node)
    return node
