"""Zip archives of text, CSV or JSON. datasets parses each member, and a resume begins with the one that it was in."""

import zipfile
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

from shardmark.formats.byte_ranges import ByteRangeReader, byte_piece, numbered
from shardmark.formats.csv_checks import OPTIONS_HINT, check_csv
from shardmark.formats.reader import FilePiece, Footprint, Offset, Reading, StreamFiles
from shardmark.pipeline.block import Block, content_bytes
from shardmark.storage.relay import relay_stream

_MEASURED_ROWS = 64


class ZipReader(ByteRangeReader):
    kind = "zip"

    @classmethod
    def create(cls, stream: StreamFiles) -> "ZipReader | None":
        return cls(stream) if stream.format in ("Csv", "Json", "Text") and stream.codecs == {"zip"} else None

    def footprint(self, file: int) -> Footprint:
        return self.stream.fallback.footprint(file)

    def describe_fault(self, error: Exception) -> str:
        return super().describe_fault(error) + f". {OPTIONS_HINT}" * (self.stream.format == "Csv")

    def byte_pieces(self, reading: Reading, start: int) -> Iterator[FilePiece]:
        """The edges of pieces are counted as if the members lay in the order of their names, with nothing between."""
        file, after = self.files[reading.span.file], reading.offset
        with reading.open(file) as raw, zipfile.ZipFile(raw) as archive:
            members = sorted(filter(_is_data, archive.infolist()), key=_walking_order)
            weights = [1 + member.compress_size for member in members]
            edges = [edge * file.size // sum(weights) for edge in accumulate(weights)]
            row = after.row
            for member, low, high in zip(members, [0, *edges], edges):
                if low < reading.offset.byte:
                    continue
                begin, done = low, 0.0
                with relay_stream(member.filename, member.file_size, partial(archive.open, member)) as url:
                    for table in self.stream.builder.read_url(reading.span.file, url):
                        if self.stream.format == "Csv":
                            check_csv(table, reading.retrier)
                        # The rows so far, against the member's size, tell how far into the member this table ends.
                        sample = table[:_MEASURED_ROWS]
                        done += content_bytes(Block(sample, [])) * len(table) / max(1, len(sample))
                        end = max(
                            begin + 1, low + int((high - low - 1) * done / (done + 1 + max(0, member.file_size - done)))
                        )
                        yield byte_piece(begin, end, len(table), numbered(table, reading.first_code() + row), after)
                        begin, row = end, row + len(table)
                if begin < high:
                    after = Offset(high, row)
                    yield byte_piece(begin, high, 0, numbered([], 0), after)


def _is_data(member: zipfile.ZipInfo) -> bool:
    return not member.is_dir() and not any(part.startswith((".", "__")) for part in member.filename.split("/"))


def _walking_order(member: zipfile.ZipInfo) -> tuple[list[str], str]:
    """A folder's files come before its folders, as in datasets."""
    *folders, name = member.filename.split("/")
    return folders, name
