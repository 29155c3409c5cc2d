"""The plan that a state of order 1 followed, made from its fingerprint.

Order 1 ran a recipe as it was written: each stage's line is a node, repeats stay where they are, and no lanes team up.
"""

import ast
import re
from dataclasses import dataclass

import msgspec

from shardmark.checkpoint.cursor import parse_cursor, require
from shardmark.checkpoint.fingerprint import BRANCH_SEPARATOR, branch_name, name_within
from shardmark.checkpoint.old_formats import Chain, Link, OldNeeds, OldPlan
from shardmark.checkpoint.plan import CombinationPlan, MixturePlan, NodePlan, SourcePlan, WeightChange
from shardmark.checkpoint.state import State
from shardmark.errors import damaged_state
from shardmark.order.draws import Schedule
from shardmark.order.layout import Shuffling
from shardmark.planning.migration import mixture_of, stack_chain

_STAGES = ("shuffle(", "map(", "filter(", "tokenize(", "pack(", "batch_by_length(")
_SOURCE = re.compile(r"\w+: (\d{1,7}) files of .*")
_SOURCE_SETTING = re.compile(r"rows \d+ to |filters |row groups |\d+ shards of ")
_SHUFFLE = re.compile(r"shuffle\(seed=(\d+), buffer_size=(\d+), spread=(\d+|None)\)")
_REPEAT = re.compile(r"repeat\((\d{1,9}|None)\)")


@dataclass(frozen=True)
class OrderOnePlan:
    state: State
    old: OldPlan

    def tree(self) -> NodePlan:
        return self._branch("", None)

    def _branch(self, name: str, shuffling_above: Shuffling | None) -> NodePlan:
        lines = self.state.fingerprint.get(name, [])
        require(lines, "its fingerprint lacks a source")
        chain = self._chain(name, lines, shuffling_above)
        shuffling = chain.bottom.shuffling
        inputs = {inner: self._branch(branch_name(name, inner), shuffling) for inner in self._input_names(name)}
        bottom = self._combination(name, lines, inputs, chain) if inputs else self._source(name, lines, shuffling)
        return stack_chain(bottom, chain, self.old.turn_length)

    def _chain(self, name: str, lines: list[str], shuffling_above: Shuffling | None) -> Chain:
        """Only a state that was saved after a change says itself which nodes ran."""
        if self.old.new_start and name in self.old.chains:
            return self.old.chains[name]
        links = tuple(filter(None, map(_link_of, lines)))
        shuffling = next(filter(None, map(_shuffling_of, lines)), shuffling_above)
        return Chain(OldNeeds(self.old.lanes, self.old.lanes, name, shuffling=shuffling), links)

    def _input_names(self, name: str) -> list[str]:
        below = (name_within(full, name) for full in self.state.fingerprint)
        return [inner for inner in below if inner and BRANCH_SEPARATOR not in inner]

    def _source(self, name: str, lines: list[str], shuffling: Shuffling | None) -> SourcePlan:
        described = _SOURCE.fullmatch(lines[0])
        require(described, "its fingerprint lacks a source")
        assert described
        return SourcePlan(
            name,
            data=(lines[0], *filter(_SOURCE_SETTING.match, lines)),
            files=int(described[1]),
            exclusion=next((line for line in lines if line.startswith("exclude(")), ""),
            shuffling=shuffling,
            extent=tuple(self.state.findings.get(name, ())),
            is_of_order_1=True,
        )

    def _combination(self, name: str, lines: list[str], inputs: dict[str, NodePlan], chain: Chain) -> NodePlan:
        label, old = lines[0], self.old
        if not label.startswith("mix"):
            return CombinationPlan(inputs, label, old.turn_length, restarts_inputs=label.startswith("all_exhausted("))
        if not name:
            require(old.eras, "its weights do not fit the recipe")
            return mixture_of(self.state, old, inputs, chain)
        weights = (WeightChange(0, _schedule_in(lines[-1].removeprefix("weights "))),)
        can_retire = any("repeat(None)" not in self.state.fingerprint[branch_name(name, inner)] for inner in inputs)
        return MixturePlan(inputs, weights, old.lanes, old.turn_length, label != "mix", can_retire, is_main=False)


def weights_of(interleave: CombinationPlan) -> Schedule | None:
    """None if its inputs take turns."""
    arguments = interleave.label.partition("(")[2].removesuffix(")")
    return None if arguments.isdigit() else _schedule_in(arguments)


def _link_of(line: str) -> Link | None:
    if repeat := _REPEAT.fullmatch(line):
        return Link("repeat", count=_number_or_none(repeat[1]))
    return Link("stage", line) if line.startswith(_STAGES) else None


def _shuffling_of(line: str) -> Shuffling | None:
    shuffle = _SHUFFLE.fullmatch(line)
    return parse_cursor(Shuffling, shuffle and list(map(_number_or_none, shuffle.groups())))


def _number_or_none(text: str) -> int | None:
    return None if text == "None" else int(text)


def _schedule_in(text: str) -> Schedule:
    try:
        schedule: Schedule = msgspec.convert(ast.literal_eval(text), Schedule)
    except (SyntaxError, ValueError, msgspec.ValidationError):
        raise damaged_state("its weights are no schedule") from None
    return schedule
