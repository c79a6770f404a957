"""Whatever a file holds, opening and reading it gives a result or a CheckpointError."""

import inspect
import random

import pytest

import dcheckpoint as dc
from dcheckpoint.weights.lazy import LazyTensor
from tests.formats import writers

ROUNDS = 120


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 6])):
        at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 12)
        match rng.randrange(6):
            case 0:
                data[at] = rng.randrange(256)
            case 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at] = (data[at] + rng.choice([-1, 1])) % 256
            case 3:
                data[at] = rng.choice(b"\x00\xff\x7fN)]}(\x85\x88RbKJh")
            case 4:
                piece = data[other : other + length][: len(data) - at]
                data[at : at + len(piece)] = piece
            case 5:
                data[at : at + 1] = data[other : other + length]
    return data


def refusals(folder, rounds, seed):
    rng, refused = random.Random(seed), 0
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for _ in range(rounds):
        path = rng.choice(files)
        whole = path.read_bytes()
        path.write_bytes(mutated(whole, rng))
        try:
            checkpoint = dc.open(folder)
            for value in checkpoint.catalog.values.values():
                value.read()
            for tensor in rng.sample(
                list(checkpoint.catalog.tensors.values()), min(8, len(checkpoint.catalog.tensors))
            ):
                assert LazyTensor(tensor).read().shape == tensor.shape
        except dc.CheckpointError:
            refused += 1
        finally:
            path.write_bytes(whole)
    return refused


def cases():
    for write in writers.ALL:
        # A zip's checksums would stop most changes before they reach the pickle.
        yield write, {"zipped": False} if "zipped" in inspect.signature(write).parameters else {}
    yield writers.torch_training, {}
    yield writers.deepspeed, {"stage": 3, "zipped": False}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("write", "options"), list(cases()))
def test_changed_bytes(tmp_path, write, options):
    write(tmp_path, **options)
    assert 0 < refusals(tmp_path, ROUNDS, seed=1) < ROUNDS
