"""The order of the samples: one endless stream of epochs, any part of which can be computed on its own.

An epoch's order is a Feistel network, keyed by the seed and the epoch. It takes no memory for the dataset's size, and
depends on no library's random numbers. A checkpoint holds only a position, so the order must never change.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_ROUNDS = 12
_MIN_BITS = 4  # a network on fewer bits favours some orders


@dataclass(frozen=True)
class Order:
    length: int
    seed: int
    shuffle: bool

    def indices(self, positions: Words) -> Words:
        """Compute the dataset's index at each of these positions in the stream."""
        epochs, places = np.divmod(positions, np.uint64(self.length))
        if not self.shuffle:
            return places
        keys, bits = self._hash(epochs, purpose=0), max((self.length - 1).bit_length(), _MIN_BITS)
        indices = _permute(places, keys, bits)
        # The network permutes a power of two. Following its cycle back into range permutes the range.
        outside = np.flatnonzero(indices >= self.length)
        while outside.size:
            indices[outside] = _permute(indices[outside], keys[outside], bits)
            outside = outside[indices[outside] >= self.length]
        return indices

    def seeds(self, positions: Words) -> Words:
        """Compute the random seed of the batch that starts at each of these positions."""
        return self._hash(positions, purpose=1)

    def _hash(self, numbers: Words, purpose: int) -> Words:
        key = _mix(_mix(np.array([self.seed % 2**64], np.uint64)) + np.uint64(purpose + 1))
        return _mix(_mix(numbers + key) ^ key)


def _permute(numbers: Words, keys: Words, bits: int) -> Words:
    """Apply to each number of `bits` bits the permutation that its key picks."""
    low_bits = bits // 2
    high_bits = bits - low_bits
    high, low = numbers >> np.uint64(low_bits), numbers & np.uint64(2**low_bits - 1)
    for turn in range(_ROUNDS):
        high += _mix(keys ^ low ^ np.uint64(turn << 32))
        high &= np.uint64(2**high_bits - 1)
        high, low, high_bits, low_bits = low, high, low_bits, high_bits
    return high << np.uint64(low_bits) | low


def _mix(words: Words) -> Words:
    """Scramble each word, with the finalizer of SplitMix64."""
    words = words ^ words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words
