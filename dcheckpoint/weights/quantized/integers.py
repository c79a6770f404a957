"""GPTQ and AWQ: small integers packed in int32 words, with a scale and a zero point for each group."""

import math
from collections.abc import Sequence

import torch

from dcheckpoint.errors import DamagedError
from dcheckpoint.formats.catalog import StoredTensor
from dcheckpoint.reading import read_box
from dcheckpoint.sharding.box import Box
from dcheckpoint.weights.assembled import taken
from dcheckpoint.weights.quantized.layers import Layer
from dcheckpoint.weights.quantized.scheme import Cut, Unpacked

GPTQ_BITS = (2, 3, 4, 8)

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}

_Inputs = list[tuple[StoredTensor, Box]]


def _words(span: slice, bits: int) -> slice:
    """The words that hold these values of a bit stream, from and to a word that starts a value."""
    unit = math.lcm(32, bits)
    return slice(span.start * bits // unit * unit // 32, -(-span.stop * bits // unit) * unit // 32)


def _unpack(words: torch.Tensor, span: slice, bits: int) -> torch.Tensor:
    """Values `span` of each row's bit stream, as uint8, from the words that `_words` named."""
    values = words.reshape(-1).contiguous().view(torch.uint8)
    if bits == 4:  # each field moves to a byte of its own
        wide = values.to(torch.int16)
        values = wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    elif bits == 2:
        wide = values.to(torch.int32)
        wide.bitwise_or_(wide << 12)
        values = wide.bitwise_or_(wide << 6).bitwise_and_(0x03030303).view(torch.uint8)
    elif bits == 3:
        low, middle, high = values.view(-1, 3).to(torch.int64).unbind(1)
        wide = low | middle << 8 | high << 16
        for shift, mask in ((20, 0x00000FFF00000FFF), (10, 0x003F003F003F003F), (5, 0x0707070707070707)):
            wide.bitwise_or_(wide << shift).bitwise_and_(mask)
        values = wide.view(torch.uint8)
    skipped = span.start - _words(span, bits).start * 32 // bits
    return values.view(len(words), -1)[:, skipped : skipped + span.stop - span.start]


def _box(*spans: slice) -> Box:
    return Box(tuple(span.start for span in spans), tuple(span.stop - span.start for span in spans))


def generation(layer: Layer) -> int:
    """Which of GPTQ's three file layouts a layer has."""
    order = layer.get("g_idx")
    return 2 if order and 0 not in order.shape else 0 if layer.get("zeros") and not layer.get("qzeros") else 1


def _matrix(layer: Layer, scheme: str) -> tuple[int, ...]:
    if layer.leaf != "qweight" or len(layer.weight.shape) != 2 or 0 in layer.weight.shape:
        raise layer.misfit(layer.leaf, "is not a matrix named qweight", scheme)
    return layer.need("qweight", layer.weight.shape, torch.int32, scheme).shape


def _gptq_shape(layer: Layer, bits: int, scheme: str) -> tuple[int, int]:
    words, outputs = _matrix(layer, scheme)
    if words * 32 % bits:
        raise layer.misfit("qweight", f"has {words} rows of words, which hold no whole number of values", scheme)
    return outputs, words * 32 // bits


class FirstGptq(Unpacked):
    """Generation 0: one float scale and one float zero for each output."""

    def __init__(self, layer: Layer, bits: int) -> None:
        scheme = f"{bits}-bit GPTQ, version 0"
        self.shape, self._bits = _gptq_shape(layer, bits, scheme), bits
        column = (self.shape[0], 1)
        self.stored = (
            layer.weight,
            layer.need("scales", column, None, scheme),
            layer.need("zeros", column, None, scheme),
        )

    def inputs(self, box: Box) -> _Inputs:
        column = box.along(1, 0, 1)
        return list(
            zip(self.stored, (_box(_words(box.slices[1], self._bits), box.slices[0]), column, column), strict=True)
        )

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        words, scales, zeros = inputs
        values = _unpack(words.T, box.slices[1], self._bits).float()
        return values.mul_(scales.float()).sub_(zeros.float()).to(self.dtype)

    def cut(self, cut: Cut) -> Sequence[StoredTensor]:
        words, scales, zeros = self.stored
        if cut.dim == 0:
            return cut.of(words, 1), cut.of(scales, 0), cut.of(zeros, 0)
        return cut.of_words(words, 0, self._bits), scales, zeros


class _Grouped(Unpacked):
    """W[o, i] = scales[g, o] * (q[i, o] - zeros[g, o]), where g is the group of input i."""

    def __init__(self, layer: Layer, shape: tuple[int, int], bits: int, group_size: int, scheme: str) -> None:
        outputs, inputs = self.shape = shape
        self._bits, self._size = bits, inputs if group_size == -1 else min(group_size, inputs)
        self._count = -(-inputs // self._size)
        if outputs * bits % 32:
            raise layer.misfit("qweight", f"has {outputs} outputs, whose zero points fill no whole words", scheme)
        self.stored = [
            layer.weight,
            layer.need("scales", (self._count, outputs), None, scheme),
            layer.need("qzeros", (self._count, outputs * bits // 32), torch.int32, scheme),
        ]

    def _groups(self, inputs: slice) -> slice:
        return slice(inputs.start // self._size, -(-inputs.stop // self._size))

    def _of_groups(self, groups: slice, outputs: slice) -> _Inputs:
        return [(self.stored[1], _box(groups, outputs)), (self.stored[2], _box(groups, _words(outputs, self._bits)))]

    def _in_order(self, inputs: slice) -> torch.Tensor:
        return torch.arange(inputs.start, inputs.stop, device="cpu") // self._size

    def _scaled(
        self, values: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        """`values` is [outputs, inputs], `scales` and `zeros` are [groups, outputs], and `rows` has each input's."""
        values, scales, zeros = (
            t.to(torch.float32, memory_format=torch.contiguous_format) for t in (values, scales, zeros)
        )
        used, lengths = rows.unique_consecutive(return_counts=True)
        if not bool((lengths == lengths[0]).all()):
            used = rows
        runs = values.view(len(values), len(used), -1)
        runs.sub_(zeros.T.contiguous().index_select(1, used)[..., None])
        runs.mul_(scales.T.contiguous().index_select(1, used)[..., None])
        return values.to(self.dtype)

    def _cut_groups(self, cut: Cut) -> list[StoredTensor]:
        return [t if self._count == 1 else cut.of_blocks(t, 0, self._size, "group") for t in self.stored[1:3]]


class Gptq(_Grouped):
    """Generations 1 and 2. The second has `g_idx`, which names each input's group."""

    def __init__(self, layer: Layer, bits: int, group_size: int, *, minus_one: bool, act_order: bool) -> None:
        scheme = f"{bits}-bit GPTQ, group size {group_size}"
        super().__init__(layer, _gptq_shape(layer, bits, scheme), bits, group_size, scheme)
        self._name, self._minus_one, self._act_order = layer.prefix + "g_idx", minus_one, act_order
        self._order = None
        if generation(layer) == 2:
            wide = layer.tensors[self._name].dtype == torch.int64
            self._order = layer.need("g_idx", self.shape[1:], torch.int64 if wide else torch.int32, scheme)
            self.stored = [*self.stored, self._order]
        elif act_order and self._count > 1 and self._name in layer.tensors:
            raise layer.misfit("g_idx", "is empty, although desc_act needs it", scheme)

    def inputs(self, box: Box) -> _Inputs:
        outputs, inputs = box.slices
        words = (self.stored[0], _box(_words(inputs, self._bits), outputs))
        if self._order is None:
            return [words, *self._of_groups(self._groups(inputs), outputs)]
        return [words, *self._of_groups(slice(0, self._count), outputs), (self._order, _box(inputs))]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        (words, scales, zeros, *order), (outputs, columns), bits = inputs, box.slices, self._bits
        rows = order[0].long() if order else self._in_order(columns) - columns.start // self._size
        if rows.min() < 0 or rows.max() >= len(scales):
            raise DamagedError(f"{self._name} is damaged: it names a group that is not among the {self._count}")
        if self._minus_one and bits != 3:  # the one was taken from the whole word, so a zero borrowed from the next
            zeros += _ONE_IN_EACH_FIELD[bits]
        zeros = _unpack(zeros, outputs, bits)
        if self._minus_one and bits == 3:
            zeros = (zeros + 1) & 7
        return self._scaled(_unpack(words.T, columns, bits), scales, zeros, rows)

    def cut(self, cut: Cut) -> Sequence[StoredTensor]:
        words, scales, zeros, *order = self.stored
        if cut.dim == 0:
            return cut.of(words, 1), cut.of(scales, 1), cut.of_words(zeros, 1, self._bits), *order
        words = cut.of_words(words, 0, self._bits)
        if not order:
            return words, *self._cut_groups(cut)
        if (
            self._act_order
            or cut.step % self._size
            or not torch.equal(read_box(order[0]).long(), self._in_order(slice(0, self.shape[1])))
        ):
            return words, scales, zeros, cut.of(order[0], 0)
        # The groups are in order, so the start of g_idx is every rank's piece counted from its own first group.
        return words, *self._cut_groups(cut), taken(order[0], 0, [range(sum(map(len, cut.runs)))])


class Awq(_Grouped):
    """The GEMM layout: four bits, packed along the outputs."""

    def __init__(self, layer: Layer, group_size: int) -> None:
        scheme = f"4-bit AWQ, group size {group_size}"
        inputs, words = _matrix(layer, scheme)
        super().__init__(layer, (words * 8, inputs), 4, group_size, scheme)

    def inputs(self, box: Box) -> _Inputs:
        outputs, inputs = box.slices
        return [(self.stored[0], _box(inputs, _words(outputs, 4))), *self._of_groups(self._groups(inputs), outputs)]

    def compute(self, box: Box, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        (words, scales, zeros), (outputs, columns) = inputs, box.slices
        shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32, device="cpu")[:, None]

        def by_output(packed: torch.Tensor) -> torch.Tensor:
            values = (packed.T.contiguous()[:, None] >> shifts).bitwise_and_(15).reshape(-1, len(packed))
            return values[outputs.start % 8 :][: box.shape[0]]

        rows = self._in_order(columns) - columns.start // self._size
        return self._scaled(by_output(words), scales, by_output(zeros).T, rows)

    def cut(self, cut: Cut) -> Sequence[StoredTensor]:
        words, scales, zeros = self.stored
        if cut.dim == 0:
            return cut.of_words(words, 1, 4), cut.of(scales, 1), cut.of_words(zeros, 1, 4)
        return cut.of(words, 0), *self._cut_groups(cut)
