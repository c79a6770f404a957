"""Quantized checkpoints: finding the packed layers, and the views that unpack or cut them."""

from dcheckpoint.weights.quantized.cutting import cut
from dcheckpoint.weights.quantized.packing import Packing, dequantized
from dcheckpoint.weights.quantized.settings import Quantization

__all__ = ["Packing", "Quantization", "cut", "dequantized"]
