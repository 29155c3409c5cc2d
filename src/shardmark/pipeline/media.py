"""Lets audio and video travel between processes.

datasets decodes them to torchcodec's decoders, which cannot be pickled. So we send the encoded bytes and the feature,
and the other process opens a new decoder from those.
"""

import sys
from collections.abc import Mapping
from typing import Any

from datasets import Audio, Video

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
    if not _is_decoder(value) or not hasattr(value, "made_by"):
        return None
    return _open_decoder, (value._hf_encoded, *value.made_by)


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
