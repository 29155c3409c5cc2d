"""Keys in the store that are cleaned up after use. The store lives as long as the job, and would grow with it."""

from typing import Any


class KeySpace:
    """The keys under one prefix. Each rank notes those that it answers for, and the last to leave deletes them all."""

    def __init__(self, store: Any, world_size: int) -> None:
        self.store = store
        self.owned: set[str] = set()
        self._world_size = world_size

    def put(self, key: str, value: bytes | str) -> None:
        self.owned.add(key)
        self.store.set(key, value)

    def read(self, key: str) -> str:
        """Empty if the key is not there. The store's own ``get`` would wait for it."""
        return str(self.store.get(key).decode()) if self.store.check([key]) else ""

    def delete(self, key: str) -> None:
        self.store.delete_key(key)
        self.owned.discard(key)

    def leave(self) -> None:
        self.store.append("keys", "".join(f"{key} " for key in self.owned))
        if self.store.add("left", 1) == self._world_size:
            for key in [*set(self.store.get("keys").decode().split()), "left", "keys"]:
                self.store.delete_key(key)

    @property
    def is_being_left(self) -> bool:
        """Whether some ranks have left, and not yet all."""
        return bool(self.store.check(["keys"]))
