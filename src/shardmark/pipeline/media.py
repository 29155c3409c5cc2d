"""Audio and video decoders cannot be pickled. They travel between processes as their bytes, and are opened anew."""

from collections.abc import Mapping
from typing import Any


def remember_features(value: Any, feature: Any, tokens: Any) -> None:
    """Note on each decoder within a decoded value how it was made."""
    if hasattr(value, "_hf_encoded"):
        value.made_by = feature, tokens
    elif isinstance(value, dict) and isinstance(feature, Mapping):
        for name in value.keys() & feature.keys():
            remember_features(value[name], feature[name], tokens)
    elif isinstance(value, list) and hasattr(feature, "feature"):
        for item in value:
            remember_features(item, feature.feature, tokens)


def reduce_decoder(value: Any) -> Any:
    """For pickle. None for any other object."""
    if type(value).__name__ not in ("AudioDecoder", "VideoDecoder") or not hasattr(value, "made_by"):
        return None
    return _open_decoder, (value._hf_encoded, *value.made_by)


def _open_decoder(encoded: Mapping[str, Any], feature: Any, tokens: Any) -> Any:
    decoder = feature.decode_example(encoded, token_per_repo_id=tokens)
    remember_features(decoder, feature, tokens)
    return decoder
