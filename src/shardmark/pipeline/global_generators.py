"""Saves and restores the global generators of Python, numpy and torch. That happens for each batch, so it is quick."""

import ctypes
import random
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import mtrand

_Memory = ctypes.c_char * (625 * 4)  # numpy's MT19937: its key, and the position in it


class _Twister(NamedTuple):
    """The memory of numpy's default generator. ``get_state`` takes fifty times as long to read it."""

    generator: Any
    memory: bytes


class GeneratorStates(NamedTuple):
    python: Any
    numpy: Any
    torch: torch.Tensor


def get_states() -> GeneratorStates:
    return GeneratorStates(random.getstate(), _get_numpy_state(), torch.default_generator.get_state())


def set_states(states: GeneratorStates) -> None:
    random.setstate(states.python)
    torch.default_generator.set_state(states.torch)
    if isinstance(states.numpy, _Twister):
        mtrand.set_bit_generator(states.numpy.generator)  # which forgets a normal that was drawn ahead
        _write(states.numpy)
    else:
        np.random.set_state(states.numpy)


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    mtrand.set_bit_generator(mtrand.get_bit_generator())  # only the default one forgets its waiting normal by itself
    torch.default_generator.manual_seed(seed % 2**63)  # so that it fits an int64; only its low 32 bits are used


def _get_numpy_state() -> Any:
    generator = mtrand.get_bit_generator()
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    # numpy draws normals in pairs, and keeps the second outside that memory. Drawing one shows if it has one.
    twister = _read(generator)
    normal = np.random.standard_normal()
    if _read(generator) != twister:
        mtrand.set_bit_generator(generator)
        _write(twister)
        return twister
    state = np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal}
    np.random.set_state(state)
    return state


def _read(generator: Any) -> _Twister:
    return _Twister(generator, _Memory.from_address(generator.ctypes.state_address).raw)


def _write(twister: _Twister) -> None:
    _Memory.from_address(twister.generator.ctypes.state_address).raw = twister.memory
