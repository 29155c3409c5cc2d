"""Saves, seeds and restores the global random generators of Python, numpy and torch.

That happens for every batch, and for every 32 rows of a ``map``, so it has to be quick.
"""

import ctypes
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]  # the stubs omit them

_TWISTER_BYTES = 625 * 4  # the state of numpy's default generator: a table of 624 numbers, and a position in it


class _NumpyState(NamedTuple):
    generator: Any  # the bit generator behind numpy.random's functions
    state: dict[str, Any]  # as ``get_state`` gives it
    signature: bytes  # equal only while the generator is in this state; empty if that cannot be told


class GeneratorStates(NamedTuple):
    python: Any
    numpy: _NumpyState
    torch: torch.Tensor


class _LastRestored:
    """The state in which we left numpy's generator. It is still in it, unless someone else has used it since."""

    numpy: _NumpyState | None = None


def get_states() -> GeneratorStates:
    return GeneratorStates(random.getstate(), _get_numpy_state(), torch.default_generator.get_state())


def sign_states() -> object:
    """It differs after any draw since a ``reseed``, and is quicker to take than the states."""
    generator = get_bit_generator()
    of_numpy = _bytes_of_twister(generator) if type(generator) is np.random.MT19937 else str(generator.state)
    return random.getstate(), of_numpy, torch.default_generator.get_state().numpy().tobytes()


def set_states(states: GeneratorStates) -> None:
    random.setstate(states.python)
    _set_numpy_state(states.numpy)
    torch.default_generator.set_state(states.torch)


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # numpy makes normal numbers in pairs, and keeps the second for the next call. Seeding drops that number only with
    # the default kind of generator. Setting the generator drops it with every kind.
    set_bit_generator(get_bit_generator())
    _LastRestored.numpy = None
    torch.default_generator.manual_seed(seed % 2**63)  # so that it fits an int64; only its low 32 bits are used


def _set_numpy_state(saved: _NumpyState) -> None:
    set_bit_generator(saved.generator)
    np.random.set_state(saved.state)
    _LastRestored.numpy = saved


def _get_numpy_state() -> _NumpyState:
    """Avoids ``get_state`` where it can, since that takes as long as a cheap ``map`` takes for six rows.

    Mostly nobody has used numpy's generator since we restored it, and then the restored state is still the answer.
    """
    generator, last = get_bit_generator(), _LastRestored.numpy
    if type(generator) is not np.random.MT19937:  # the other kinds have small states, which are quick to read
        return _NumpyState(generator, dict(np.random.get_state(legacy=False)), b"")
    signature = _bytes_of_twister(generator)
    if last and last.generator is generator and last.signature == signature:
        return last
    state: dict[str, Any] = dict(np.random.get_state(legacy=False))
    state["state"]["key"] = state["state"]["key"].tolist()  # ``set_state`` reads a list many times as fast as an array
    # A normal number that numpy has kept for the next call can be used up without any change to the generator.
    return _NumpyState(generator, state, b"" if state["has_gauss"] else signature)


def _bytes_of_twister(generator: Any) -> bytes:
    """They are only read and compared."""
    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
