"""Lets audio, video and PDF files travel between a rank and its workers.

datasets decodes them to objects that cannot be pickled. So we send the encoded bytes and the feature, and the other
process decodes them again.
"""

import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Audio, Pdf, Video

from shardmark.pipeline.nested import features_within


def has_decoders(features: Mapping[str, Any] | None) -> bool:
    """Whether the features hold audio or video at any depth."""
    return any(isinstance(feature, Audio | Video) for feature in features_within(features))


def remember_features(value: Any, feature: Any, tokens: Any) -> None:
    """Store on each decoder within a value the feature and the Hub tokens that opened it, for ``reduce_decoder``."""
    if hasattr(value, "_hf_encoded"):  # where datasets keeps a decoder's path and bytes
        value.made_by = feature, tokens
    elif isinstance(value, dict) and isinstance(feature, Mapping):
        for name in value.keys() & feature.keys():
            remember_features(value[name], feature[name], tokens)
    elif isinstance(value, list) and hasattr(feature, "feature"):
        for item in value:
            remember_features(item, feature.feature, tokens)


def reduce_decoder(value: Any) -> Any:
    """What ``__reduce__`` would give for a decoder: a function and the arguments that open it again. Otherwise None."""
    pdfs: Any = sys.modules.get("pdfplumber")
    if isinstance(value, getattr(pdfs, "PDF", ())):
        return _open_decoder, ({"bytes": _bytes_of_pdf(value), "path": None}, Pdf(), None)
    if not _is_decoder(value):
        return None
    if hasattr(value, "made_by"):
        return _open_decoder, (value._hf_encoded, *value.made_by)
    if hasattr(value, "get_all_samples"):  # a function of the user's has opened it, and its file is out of reach
        return _open_decoder, ({"bytes": _as_wave(value.get_all_samples()), "path": None}, Audio(), None)
    raise TypeError(
        "A video decoder that a function of yours has opened cannot leave its worker. "
        "Return the file's bytes or path, with features= that make it a Video, or return frames."
    )


def _bytes_of_pdf(pdf: Any) -> bytes:
    if pdf.stream.closed:
        return Path(pdf.path).read_bytes()
    pdf.stream.seek(0)
    return bytes(pdf.stream.read())


def _as_wave(samples: Any) -> bytes:
    """A WAVE file of 32-bit floats, which are what a decoder gives."""
    channels, data = len(samples.data), samples.data.T.contiguous().numpy().astype("<f4").tobytes()
    layout = struct.pack(
        "<IHHIIHH", 16, 3, channels, samples.sample_rate, 4 * channels * samples.sample_rate, 4 * channels, 32
    )
    body = b"WAVEfmt " + layout + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + bytes(body)


def _is_decoder(value: Any) -> bool:
    """torchcodec is optional and slow to import. Until someone else has imported it, there can be no decoder."""
    decoders: Any = sys.modules.get("torchcodec.decoders")
    if not hasattr(decoders, "VideoDecoder") or not hasattr(decoders, "AudioDecoder"):  # or it is being imported now
        return False
    return isinstance(value, (decoders.AudioDecoder, decoders.VideoDecoder))


def _open_decoder(encoded: Mapping[str, Any], feature: Any, tokens: Any) -> Any:
    decoder = feature.decode_example(encoded, token_per_repo_id=tokens)
    remember_features(decoder, feature, tokens)
    return decoder
