"""One event loop for each process, so that the clients which async functions share stay usable."""

import asyncio
import os
import threading
from functools import cache
from typing import Any


def await_all(awaitables: list[Any]) -> list[Any]:
    """Their results, or the exceptions that they raise."""
    future = asyncio.run_coroutine_threadsafe(_gather(awaitables), _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


async def _gather(awaitables: list[Any]) -> list[Any]:
    return list(await asyncio.gather(*awaitables, return_exceptions=True))


@cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """In a thread of its own, since the caller's may already run one, as in a notebook."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="shardmark-async", daemon=True).start()
    return loop
