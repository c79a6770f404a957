"""Any box of any tiling, stored with any strides, read through any window."""

import random

import pytest
import torch

from dcheckpoint.errors import DamagedError
from dcheckpoint.formats.catalog import DataFile, Extent, Listed
from dcheckpoint.reading import Request, read, read_box
from dcheckpoint.reading.runs import plan_runs
from dcheckpoint.sharding.box import Box
from dcheckpoint.storage.local import LocalStore

PAGE = 4096


def tiled(draw, box, depth):
    dims = [dim for dim, length in enumerate(box.shape) if length > 1]
    if not depth or not dims or draw.random() < 0.2:
        return [box]
    dim = draw.choice(dims)
    start, cut = box.offset[dim], draw.randrange(1, box.shape[dim])
    halves = box.along(dim, start, cut), box.along(dim, start + cut, box.shape[dim] - cut)
    return [cell for half in halves for cell in tiled(draw, half, depth - 1)]


def scattered(draw, shape, dtype):
    """A flat tensor, and a view of it with this shape whose dimensions lie in any order and with any gaps."""
    strides, size = [0] * len(shape), draw.choice([1, 1, 1, 2])
    for dim in draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.5 else reversed(range(len(shape))):
        strides[dim] = size
        size = size * shape[dim] + draw.choice(
            [0, 0, 0, 3, 5000 if size * shape[dim] * 100 > torch.Size(shape).numel() else 0]
        )
    flat = torch.full((size,), 101, dtype=dtype)
    return flat, flat.as_strided(shape, strides)


def stored(draw, store, whole):
    contents, placed = [bytearray(), bytearray()], []
    for cell in tiled(draw, Box.whole(whole.shape), 3):
        flat, view = scattered(draw, cell.shape, whole.dtype)
        view.copy_(whole[cell.slices])
        content = contents[number := draw.randrange(2)]
        content += bytes(draw.choice([0, 0, 1, 8, 20_000]))
        placed.append((cell, number, len(content), None if view.is_contiguous() else view.stride()))
        content += flat.numpy().tobytes()
    files = [DataFile(store, str(number), len(content)) for number, content in enumerate(contents)]
    for file, content in zip(files, contents, strict=True):
        file.block = draw.choice([0, PAGE, store.read_size])
        with open(file.url, "wb") as output:
            output.write(content)
    return Listed(tuple(whole.shape), whole.dtype, [Extent(cell, files[n], *rest) for cell, n, *rest in placed])


def any_box(draw, shape):
    spans = [(0, n) if draw.random() < 0.4 else sorted(draw.randint(0, n) for _ in "ab") for n in shape]
    return Box(tuple(a for a, _ in spans), tuple(b - a for a, b in spans))


def test_any_boxes_arrive_and_nothing_around_them_changes(tmp_path):
    store = LocalStore(str(tmp_path))
    store.concurrency = 2
    for seed in range(150):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        store.read_size, store.read_gap = PAGE * draw.choice([1, 2, 16]), draw.choice([0, PAGE, 16 * PAGE])
        shape = draw.choice([(), (9000,), (3, 5000), (700, 9), (20, 30, 17), (4, 1, 50, 33)])
        whole = torch.randint(100, shape).to(draw.choice([torch.uint8, torch.float16, torch.int32, torch.float64]))
        tensor = stored(draw, store, whole)
        boxes = [any_box(draw, shape) for _ in range(3)]
        targets = [scattered(draw, box.shape, draw.choice([whole.dtype, torch.float32])) for box in boxes]
        requests = [Request(tensor, box, view) for box, (_, view) in zip(boxes, targets, strict=True)]
        for run in plan_runs(requests):
            unit = run.file.block or PAGE
            assert run.start % unit == 0 and (run.stop % unit == 0 or run.stop == run.file.size), seed
            assert run.stop - run.start <= store.read_size + unit, seed
        read(requests)
        for box, (flat, view) in zip(boxes, targets, strict=True):
            assert torch.equal(view, whole[box.slices].to(view.dtype)), seed
            assert (flat != 101).sum() == box.numel, seed


def test_wide_gaps_are_skipped_and_narrow_ones_are_read(tmp_path):
    store = LocalStore(str(tmp_path))
    row, file = 4 * store.read_gap, DataFile(store, "a", 16 * store.read_gap)
    tensor = Listed((4, row), torch.uint8, [Extent(Box.whole((4, row)), file, 0)])

    def ranges(width):
        request = Request(tensor, Box((0, 0), (4, width)), torch.empty(4, width, dtype=torch.uint8))
        return [(run.start, run.stop) for run in plan_runs([request])]

    assert ranges(PAGE) == [(n * row, n * row + PAGE) for n in range(4)]
    assert ranges(row - PAGE) == [(0, 4 * row - PAGE)]


@pytest.mark.parametrize(
    ("spans", "fault"),
    [([(0, 4), (5, 3)], "holds 7 of the 8"), ([(0, 4), (3, 4)], "overlap"), ([(0, 4), (4, 4)], "cut short")],
)
def test_extents_that_do_not_make_the_tensor_are_damage(tmp_path, spans, fault):
    file = DataFile(LocalStore(str(tmp_path)), "a", 7)
    tensor = Listed((8,), torch.uint8, [Extent(Box((at,), (count,)), file, at) for at, count in spans])
    with pytest.raises(DamagedError, match=fault):
        read_box(tensor)
