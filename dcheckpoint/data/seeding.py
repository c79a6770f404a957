"""Seeding the global random streams for each batch, so that its augmentations depend on its position alone."""

# NumPy documents get_bit_generator and set_bit_generator, but its stubs do not export them.
# mypy: disable-error-code="attr-defined"

import ctypes
import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

_TwisterState = ctypes.c_char * (625 * 4)
"""The memory of NumPy's `MT19937`: 624 words and a position."""


def seed_streams(seed: int) -> None:
    """Seed the streams of Python, NumPy and torch's CPU. The three share an algorithm, so each gets its own seed."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


class SeededIndices(list[int]):
    """A batch's indices, which seed the streams of the process that unpickles them.

    A `DataLoader` has no hook before each batch, and a wrapper would take the dataset's place in `get_worker_info()`.
    But a worker unpickles each batch's indices just before it reads that batch.
    """

    __slots__ = ("seed",)
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.seed, self[:])


def _arrive(seed: int, indices: list[int]) -> list[int]:
    seed_streams(seed)
    return indices


def call_seeded(seed: int, function: Callable[[Any], T], argument: Any) -> T:
    """Call `function(argument)` with seeded streams, and then put them back as they were."""
    python_state, torch_state, restore_numpy = random.getstate(), torch.default_generator.get_state(), _save_numpy()
    try:
        seed_streams(seed)
        return function(argument)
    finally:
        random.setstate(python_state)
        torch.default_generator.set_state(torch_state)
        restore_numpy()


def _save_numpy() -> Callable[[], None]:
    """Save NumPy's global stream, and give the function that restores it.

    For the default generator `get_state` and `set_state` take longer than a small batch does, so this copies its
    memory. That leaves out the spare value which a draw of normals may have kept. One more draw shows whether there
    is one, since the generator then stays where it is.
    """
    generator = np.random.get_bit_generator()
    if type(generator) is np.random.MT19937:
        memory = _TwisterState.from_address(generator.ctypes.state_address)
        saved = memory.raw
        normal = np.random.standard_normal()
        if memory.raw != saved:

            def restore() -> None:
                np.random.set_bit_generator(generator)  # drops any spare normal
                memory.raw = saved

            return restore
        state = np.random.get_state(legacy=False) | {"has_gauss": 1, "gauss": normal}
    else:
        state = np.random.get_state(legacy=False)
        np.random.set_bit_generator(generator)  # seeding this kind would leave the spare normal to the batch
    return lambda: np.random.set_state(state)
