"""Saves, seeds and restores the global random generators of Python, numpy and torch.

That happens for every batch, and for every 32 rows of a ``map``, so it has to be quick.
"""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]  # the stubs omit them


class _NumpyState(NamedTuple):
    generator: Any  # the bit generator behind numpy.random's functions
    state: dict[str, Any]  # as ``get_state`` gives it
    next_draws: list[int]  # the generator's next two raw numbers, or none if they do not identify the state


class GeneratorStates(NamedTuple):
    python: Any
    numpy: _NumpyState
    torch: torch.Tensor


class _LastRestored:
    """The state in which we left numpy's generator. It is still in it, unless someone else has used it since."""

    numpy: _NumpyState | None = None


def get_states() -> GeneratorStates:
    return GeneratorStates(random.getstate(), _get_numpy_state(), torch.default_generator.get_state())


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

    Mostly nobody has used numpy's generator since we restored it. We find that out by drawing two numbers: if they are
    those that follow the restored state, that state is still the answer. Either way, the draws are taken back.
    """
    generator = get_bit_generator()
    last = _LastRestored.numpy
    if last is None or last.generator is not generator or not last.next_draws:
        return _read_numpy_state(generator, draws_to_take_back=0)
    for drawn, expected in enumerate(last.next_draws, start=1):
        if generator.random_raw() != expected:
            return _read_numpy_state(generator, draws_to_take_back=drawn)
    np.random.set_state(last.state)
    return last


def _read_numpy_state(generator: Any, draws_to_take_back: int) -> _NumpyState:
    state: dict[str, Any] = dict(np.random.get_state(legacy=False))
    if type(generator) is not np.random.MT19937:  # the other kinds have small states, which are quick to read
        return _NumpyState(generator, state, [])

    # MT19937 hands out a table of 624 numbers, and then refills it. So a draw is taken back by moving the position. If
    # our draw caused a refill, the state is now the start of the new table, from which the same numbers follow.
    table, position = state["state"]["key"], state["state"]["pos"]
    state["state"] = {
        "key": table.tolist(),  # ``set_state`` reads a list many times as fast as an array
        "pos": max(0, position - draws_to_take_back),
    }
    np.random.set_state(state)
    if state["has_gauss"]:  # the kept normal number can be used up without a draw, so no draw would show that
        return _NumpyState(generator, state, [])
    next_draws = generator.random_raw(2).tolist()
    np.random.set_state(state)
    return _NumpyState(generator, state, next_draws)
