"""What both ways to pack documents into sequences of one length share: their options, and their input and output."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from datasets import List, Value

from shardmark.checkpoint.plan import Kind
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Look, Needs, Size
from shardmark.pipeline.node import AnyNode
from shardmark.pipeline.origins import NOWHERE
from shardmark.pipeline.stage import S, Stage
from shardmark.pipeline.tokens import IGNORED
from shardmark.stages.pack_documents import Documents
from shardmark.stages.pack_groups import Group, Stretch
from shardmark.stages.pack_media import check_features
from shardmark.stages.pack_options import Packing
from shardmark.stages.pack_sequences import SequenceFormat
from shardmark.stages.tokenize import special_id
from shardmark.stages.transform import Transform

_LEAST_SEQUENCES = 100  # for each lane, which drops half a sequence on average
TOKEN_BYTES = 4  # in memory
_BYTES_PER_TOKEN = 12  # three times what text has, to err towards fewer lanes


class Pack(Stage[S]):
    makes_batches = True

    def __init__(self, parent: AnyNode, packing: Packing) -> None:
        eos = packing.eos_token_id
        separator = None if eos is False else eos
        pads = (packing.pad_token_id, separator, special_id(parent, "eos_token_id"), 0)
        named_pad = next(pad for pad in pads if pad is not None)  # the tokenizer has its own line of the fingerprint
        own_pad = special_id(parent, "pad_token_id")
        self.pad = named_pad if packing.pad_token_id is not None or own_pad is None else own_pad
        self.packing = packing
        self.restarts_positions, self.marks_boundaries = packing.position_ids, packing.boundaries
        has_own_ids, tokens = _has_only_ids(parent), parent.all_tokens()
        gets_labels = any(each.has_labels for each in tokens) and (
            packing.columns is None or "labels" in packing.columns
        )
        columns = ["labels"] * gets_labels if packing.columns is None and has_own_ids else packing.columns
        if packing.columns is None:
            check_features(parent.features or {})
        # Where documents do not attend to each other, none can predict the next one's first token.
        self.joins_labels = packing.shift and packing.mode == "concat" and not packing.position_ids
        self.documents = Documents(
            columns,
            separator,
            parent.policy,
            packing.bos_token_id,
            packing.shift,
            self.joins_labels,
            has_own_ids,
            refuses_media=packing.columns is None,
            drops_leading_eos=any(each.are_from_files for each in tokens),
            fills_labels=gets_labels,
            overlong=packing.overlong or "split",
            seq_len=packing.seq_len,
        )
        has_labels = packing.labels or packing.remainder == "pad" or packing.mode == "whole"  # they mark the padding
        self.format = SequenceFormat(
            packing.seq_len, packing.position_ids, has_labels, packing.shift, packing.source_ids
        )
        self.tokens_a_row = packing.seq_len
        self.most_rows_in_one = packing.seq_len + 1  # a document has at least one token, and one more may be awaited
        self.least_input = Size(0, _LEAST_SEQUENCES * _BYTES_PER_TOKEN * packing.seq_len)

        settings = [str(packing.seq_len), packing.mode, f"eos={separator}"]
        if packing.bos_token_id is not None:
            settings.append(f"bos={packing.bos_token_id}")
        if packing.mode == "whole":
            settings += [f"pad={named_pad}", f"window={packing.window}"]
        elif packing.remainder == "pad":
            settings += [f"pad={named_pad}", "remainder=pad"]
        settings += [name for name in ("position_ids", "labels", "shift", "source_ids") if getattr(packing, name)]
        if packing.overlong != "split":
            # Up to a chat that is refused, the order is that of "truncate". So a run can resume with that as it is.
            settings.append(f"overlong={'truncate' if packing.overlong == 'refuse' else packing.overlong}")
        if packing.most_documents:
            settings.append(f"{packing.most_documents} documents of up to {packing.context}")
        super().__init__(parent, f"pack({', '.join(settings)})")

    def count_teams(self, look: Look, needs: Needs) -> int:
        return needs.lanes if look.lanes_are_pinned else super().count_teams(look, needs)

    def derive_features(self) -> Mapping[str, Any] | None:
        columns, fills_labels = self.documents.columns, self.documents.fills_labels
        if columns is None or len(columns) > fills_labels:  # the types of carried columns are the rows' own
            return None
        has_labels = self.format.labels or self.packing.shift or fills_labels
        added = {"position_ids": self.format.position_ids, "labels": has_labels}
        names = ["input_ids", *compress(added, added.values()), *["source_ids"] * self.packing.source_ids]
        return dict.fromkeys(names, List(Value("int64"), self.packing.seq_len))

    def row_bytes(self, input_row_bytes: float) -> float:
        return self.packing.seq_len * TOKEN_BYTES

    def input_needs(self, needs: Needs) -> Needs:
        return replace(super().input_needs(needs), counts_tokens=True)

    def input_lane(self, lane: Lane) -> Lane:
        return replace(lane, wants=self.documents.wants)

    def padded(self, sequence: list[Stretch]) -> list[Stretch]:
        room = self.packing.seq_len - sum(stretch.length for stretch in sequence)
        if not room:
            return sequence
        fill = {"input_ids": self.pad, "labels": IGNORED}
        arrays = {}
        for name, array in sequence[0].group.arrays.items():
            kind = np.int64 if array.dtype.kind in "iu" else array.dtype
            arrays[name] = np.broadcast_to(np.array(fill.get(name, 0), kind), room)
        return [*sequence, Group(arrays, np.array([room]), [NOWHERE]).between(0, room)]


def _has_only_ids(node: AnyNode) -> bool:
    """Whether nothing since the ids were made can have added a per-token column, so that no other needs reading."""
    if node.tokens:
        return True
    may_add = isinstance(node, Transform) and node.kind is not Kind.FILTERS
    inputs = node.inputs().values()
    return not may_add and bool(inputs) and all(map(_has_only_ids, inputs))
