"""What each scheme gives: the plain weight of a layer, and a tensor-parallel rank's packed pieces."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dcheckpoint.errors import MismatchError
from dcheckpoint.formats.catalog import Computed, StoredTensor
from dcheckpoint.weights.assembled import taken


@dataclass(frozen=True)
class Cut:
    """One rank's share of a plain weight [outputs, inputs]."""

    name: str
    dim: int
    runs: Sequence[range]
    step: int
    """Every run of every rank starts and stops on a multiple of this."""

    def of(self, tensor: StoredTensor, dim: int) -> StoredTensor:
        """The share of a tensor that has one element along `dim` for each of the weight's."""
        return taken(tensor, dim, self.runs)

    def of_blocks(self, tensor: StoredTensor, dim: int, size: int, what: str) -> StoredTensor:
        """The share of a tensor that has one element for `size` of the weight's."""
        self._on_edges(size, what)
        return taken(tensor, dim, [range(run.start // size, run.stop // size) for run in self.runs])

    def of_words(self, tensor: StoredTensor, dim: int, bits: int) -> StoredTensor:
        """The share of a tensor of int32 words that has `bits` bits for each of the weight's elements."""
        self._on_edges(32 // math.gcd(32, bits), "packed word")
        return taken(tensor, dim, [range(run.start * bits // 32, run.stop * bits // 32) for run in self.runs])

    def _on_edges(self, size: int, what: str) -> None:
        if self.step % size:
            raise MismatchError(
                f"{self.name} cannot stay packed under this split: pieces of {self.step} "
                f"{('outputs', 'inputs')[self.dim]} would end inside a {what}, and must be multiples of {size}. "
                "Use fewer ranks, or load .dequantized()"
            )


class Unpacked(Computed):
    """The plain weight of a quantized layer. Making one checks the layer's tensors against the settings."""

    stored: Sequence[StoredTensor]
    """The tensors that it is made from, the packed weight first."""
    dtype = torch.float32

    @abstractmethod
    def cut(self, cut: Cut) -> Sequence[StoredTensor]:
        """A rank's pieces of `stored`."""
