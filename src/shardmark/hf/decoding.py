"""``decode(num_threads=)``, which datasets also adds by itself where each row must be fetched."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from shardmark.hf.tree import Step
from shardmark.pipeline.media import remember_features


class DecodeInThreads:
    """Takes the place of datasets' function, whose threads do not survive a fork."""

    def __init__(self, step: Step) -> None:
        self._decode = step.function.args[1]
        self._threads = max(1, step.max_num_running_async_map_functions_in_parallel // 2)

    async def __call__(self, row: Any) -> Any:
        row = await asyncio.wrap_future(_pool(os.getpid(), self._threads).submit(self._decode, row))
        features = getattr(self._decode, "func", self._decode).__self__
        remember_features(row, features, getattr(self._decode, "keywords", {}).get("token_per_repo_id"))
        return row


@cache
def _pool(process_id: int, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "shardmark-decode")
