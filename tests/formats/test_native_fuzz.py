"""Seeded changes to a checkpoint, with the checksums made anew so that the parsers see them.

A change may give another sound checkpoint. So a result is right if it holds nothing but what was stored.
"""

import contextlib
import json
import random
import resource
import shutil

import psutil
import pytest
import torch
import xxhash
from msgspec import msgpack

import dcheckpoint as dc
from dcheckpoint.reading import engine
from dcheckpoint.state import values
from tests.frozen import contents
from tests.support.ranks import run_ranks

NUMBERS = [-1, 0, 1, 2, 3, 7, 4096, 2**31, 2**40, 2**62, 2**63, 2**64, -(2**63), 10**30]
OTHERS = [None, True, 0.5, "", "../x", "F64", "large", "values", [], {}, [[]], [0], [2**40] * 2, [0, 2**63], [1] * 99]
UNREAD = 0xA5


def places(tree):
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(item, dict | list):
            yield from places(item)


def mutate(draw, tree):
    found = list(places(tree))
    holder, key = draw.choice(found)
    old, chance = holder[key], draw.random()
    if chance < 0.1:
        del holder[key]
    elif chance < 0.25:
        other, at = draw.choice(found)
        holder[key] = json.loads(json.dumps(other[at]))
    elif type(old) is int and chance < 0.9:
        holder[key] = draw.choice([*NUMBERS, *[old - 1, old + 1] * 4])
    elif isinstance(old, list) and old and chance < 0.7:
        old.insert(0, draw.choice(old))
    else:
        holder[key] = draw.choice(OTHERS)


def write_manifest(folder, body):
    text = json.dumps(body, separators=(",", ":"))
    checksum = xxhash.xxh3_128_hexdigest(text.encode())
    envelope = f'{{"format":"dcheckpoint","version":1,"checksum":"{checksum}","body":{text}}}'
    (folder / "manifest.json").write_text(envelope)


def rewrite_header(draw, path, entry):
    """Change the file's header, and make its checksums and its entry in the manifest agree."""
    data, block = path.read_bytes(), entry[5]
    header = json.loads(data[8 : entry[4]])
    start = header.pop("%checksums")["data_offsets"][0]
    if draw.random() < 0.4:
        key = draw.choice(list(header))
        corner = ",".join(str(draw.choice(NUMBERS[:6] * 3 + NUMBERS)) for _ in header[key].get("shape", "x"))
        header[f"{key.partition('%[')[0]}%[{corner}]"] = header.pop(key) if draw.random() < 0.7 else header[key]
    else:
        mutate(draw, header)
    text = json.dumps(header).encode()
    head = len(text).to_bytes(8, "little") + text
    body = head + data[entry[4] :][:start]
    sums = b"".join(xxhash.xxh3_64_digest(body[at : at + block]) for at in range(0, len(body), block))
    path.write_bytes(body + sums)
    entry[3:7] = len(body + sums), len(head), block, xxhash.xxh3_128_hexdigest(head + sums)


def use(folder):
    """Read all of it in every way. Gives how many entries were refused."""
    refused = 0
    with contextlib.suppress(dc.CheckpointError):
        dc.verify(folder)
    for options in ({}, {"tp_rank": 0}):
        try:
            stored = dc.open(folder, **options)
            stored.optimizer_map  # noqa: B018
        except dc.CheckpointError:
            return -1
        for name in (name for name in stored if not options or name.startswith("model")):
            try:
                for found in {id(version): version for version in [stored[name], *stored.versions(name)]}.values():
                    if hasattr(found, "read"):
                        tensor = found.read()
                        assert (tensor.shape, tensor.dtype) == (found.shape, found.dtype)
                        assert bytes([UNREAD]) * 2 not in tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
            except dc.CheckpointError:
                refused += 1
    return refused


def limited(check):
    """Run `check` in a process of its own, with 1 GB of memory to spare and 60 s of processor time."""

    def job(rank):
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 10**9,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        return check()

    return run_ranks(1, job)[0]


@pytest.mark.parametrize("part", ["manifest", "headers"])
def test_a_changed_checkpoint_is_read_or_refused(tmp_path, part):
    folder = shutil.copytree(contents.FOLDER, tmp_path / "copy")

    def check():
        request, outcomes = engine._request, set()

        def marked(*arguments):
            made = request(*arguments)
            if 0 < made.into.nbytes < 1 << 20:
                made.into.view(-1).view(torch.uint8).fill_(UNREAD)
            return made

        engine._request = marked
        for seed in range(50):
            draw, body = random.Random(seed), json.loads((contents.FOLDER / "manifest.json").read_text())["body"]
            kind, rank, number, *_ = entry = draw.choice(body["files"])
            path = folder / f"{kind}-{rank:05}-{number}-{body['id']}.safetensors"
            if part == "headers":
                rewrite_header(draw, path, entry)
            else:
                mutate(draw, draw.choice([body, *[each for each in body.values() if isinstance(each, dict | list)]]))
            write_manifest(folder, body)
            try:
                outcomes.add(min(use(folder), 1))
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
            shutil.copy(contents.FOLDER / path.name, path)
        return outcomes

    assert limited(check) >= {0, 1}


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body["tilings"][0].update(shape=[0, 2**63], starts=[[0], [0]]),
        lambda body: body.update(world_size=2**40),
        lambda body: body["tensors"][0].update(patterns=[[["0", "1"]] * 64]),
    ],
    ids=["length", "ranks", "names"],
)
def test_sizes_past_the_limits_are_refused_on_opening(tmp_path, change):
    dc.save({"w": torch.ones(0, 2)}, tmp_path)
    change(body := json.loads((tmp_path / "manifest.json").read_text())["body"])
    write_manifest(tmp_path, body)
    with pytest.raises(dc.CheckpointError):
        dc.open(tmp_path)


def extension(code, payload):
    return msgpack.Ext(code, msgpack.encode(payload))


def test_a_changed_value_is_read_or_refused():
    def check():
        sound, outcomes = values.encode(contents.values(), "v"), set()
        for seed in range(20_000):
            draw, data = random.Random(seed), bytearray(sound)
            for _ in range(draw.randint(1, 3)):
                at = draw.randrange(len(data))
                data[at : at + draw.choice([0, 1, 1, 1, 1, 5])] = draw.randbytes(1)
            try:
                values.decode(bytes(data), "v")
                outcomes.add("read")
            except dc.CheckpointError:
                outcomes.add("refused")
        return outcomes

    assert limited(check) == {"read", "refused"}


def test_a_few_bytes_cannot_stand_for_a_huge_or_deep_value():
    def check():
        endless, rowless = extension(6, [1, 10**15, 1]), extension(11, ["<f4", [10**15, 0], b""])
        for bomb in (endless, rowless, 10**15):
            shapes = [bomb, [bomb], [[bomb]], [bomb, None], [None, bomb], [None, [bomb]], ["<f4", bomb, b""]]
            shapes += [[bomb, [1], b""], [[bomb], [1], b""], [[["a", "<f4", bomb]], [1], b""], [None, [1], bomb]]
            for data in (msgpack.encode(extension(code, shape)) for code in range(-3, 28) for shape in shapes):
                try:
                    values.decode(data, "v")
                except dc.CheckpointError as error:
                    assert "MemoryError" not in str(error), data
        deep = []
        for _ in range(200):
            deep = [extension(0, deep)]
        for data in (msgpack.encode(deep), b"\x91" * 10**6, b"\xdd\xff\xff\xff\xff"):
            with pytest.raises(dc.CheckpointError, match="the value v is damaged"):
                values.decode(data, "v")

    limited(check)


def test_what_could_not_be_read_back_is_not_saved(tmp_path):
    with pytest.raises(dc.CheckpointError, match="w has more than 64 dimensions"):
        dc.save({"w": torch.ones([1] * 65)}, tmp_path)
    dc.save({"w": torch.ones([1] * 64)}, tmp_path)
    assert dc.open(tmp_path)["w"].read().item() == 1
