"""Simulated: the real planners and manifest code, in one process, for jobs far larger than this machine.

No bytes are written. One rank's side runs in full. The other ranks' messages are built from their
coordinates, and their files' entries from the sizes of their shares.
"""

import math
import pickle
import sys
import time
from types import SimpleNamespace

import msgspec
import numpy as np
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from dcheckpoint import dtypes, names
from dcheckpoint.formats import manifest as manifests
from dcheckpoint.formats import native
from dcheckpoint.garbage import uncollected
from dcheckpoint.loading import checks
from dcheckpoint.loading.stored import Stored
from dcheckpoint.loading.wanted import Wanted
from dcheckpoint.saving import commit, plan, values
from dcheckpoint.saving.describe import describe, plan_files
from dcheckpoint.saving.files import KIND_OF
from dcheckpoint.sharding.kin import digest_of
from dcheckpoint.sharding.placements import mesh_cut
from dcheckpoint.state.entries import Namer
from dcheckpoint.state.roles import Role
from dcheckpoint.state.tensors import Held, OnMesh
from dcheckpoint.state.walk import walk
from dcheckpoint.storage import open_store
from scripts.benchmarks.measure import add_row

CAP = 2 * 10**9


def llama_405b(rank, world):
    """Pipeline stages x FSDP2 x 8 tensor-parallel ranks. Gives the rank's kind, mesh, coordinate and parameters."""
    stages = min(16, world // 16)
    stage, within = divmod(rank, world // stages)
    rows, columns, whole = ((0, 8), (0, 1)), ((0, 1), (1, 1)), ((0, 1), None)
    layer = {"q": ((16384, 16384), rows), "k": ((1024, 16384), rows), "v": ((1024, 16384), rows)}
    layer |= {"o": ((16384, 16384), columns), "gate": ((53248, 16384), rows), "up": ((53248, 16384), rows)}
    layer |= {"down": ((16384, 53248), columns), "norm1": ((16384,), whole), "norm2": ((16384,), whole)}

    def parameters():
        layers = np.array_split(range(126), stages)[stage]
        found = {f"layers.{n}.{name}.weight": spec for n in layers for name, spec in layer.items()}
        ends = {0: "embed.weight", stages - 1: "head.weight"}
        return found | ({ends[stage]: ((128256, 16384), rows)} if stage in ends else {})

    return stage, (world // stages // 8, 8), divmod(within, 8), parameters


def experts_256(rank, world):
    """58 layers of 256 experts, over 64 expert-parallel ranks x FSDP2. The other weights are FSDP2 over all ranks."""
    copy, place = divmod(rank, 64)

    def parameters():
        found = {}
        for n in range(58):
            found |= {f"layers.{n}.{name}.weight": ((16384, 7168), ((0, 1), (0, 1))) for name in "qkvo"}
            for expert in range(4 * place, 4 * place + 4):
                found |= {f"layers.{n}.experts.{expert}.w{w}.weight": ((2048, 7168), ((0, 1),)) for w in (1, 2, 3)}
        return found

    return place, (world // 64, 64), (copy, place), parameters


def _cut(spec, kind, mesh, coordinate):
    shape, shardings = spec
    dims = len(shardings)
    return mesh_cut(shape, shardings, mesh[:dims], coordinate[:dims], 1 + kind if dims == 1 else 1)


def _placement(sharding):
    if sharding is None:
        return Replicate()
    return Shard(sharding[0]) if sharding[1] == 1 else _StridedShard(sharding[0], split_factor=sharding[1])


class Mesh:
    """All that planning asks of a DeviceMesh."""

    mesh_dim_names = None

    def __init__(self, shape, coordinate):
        self.shape, self.mesh, self.get_coordinate = shape, np.array(shape), lambda: coordinate
        self.ndim, self.size = len(shape), shape.__getitem__


def _tensors(kind, mesh, coordinate, parameters):
    """A rank's entries, on the meta device, each with its parameter's spec."""
    meshes = {dims: Mesh(mesh[:dims], coordinate[:dims]) for dims in (1, 2)}
    step, found = torch.empty((), device="meta"), []
    for name, spec in parameters.items():
        local = torch.empty(_cut(spec, kind, mesh, coordinate).local, device="meta")
        frame = OnMesh(spec[0], meshes[len(spec[1])], tuple(map(_placement, spec[1])))
        found.append((Held(f"model/{name}", local, local, Role.PARAMETER, (), frame), spec))
        for key in ("exp_avg", "exp_avg_sq"):
            found.append((Held(f"optimizer/model/{name}/{key}", local, local, Role.MOMENT, (), frame), spec))
        found.append((Held(f"optimizer/model/{name}/step", step, step, Role.STATE), None))
    return found


class Clock:
    def __init__(self):
        self.seconds = 0.0

    def __enter__(self):
        self._started = time.perf_counter()

    def __exit__(self, *error):
        self.seconds += time.perf_counter() - self._started


class Wire:
    """Encodes messages as the store carries them, and counts the bytes."""

    def __init__(self):
        self.bytes = 0

    def send(self, messages):
        encoded = [msgspec.msgpack.encode(message) for message in messages]
        self.bytes += sum(map(len, encoded))
        return encoded

    @staticmethod
    def receive(encoded, kind):
        return list(map(msgspec.msgpack.Decoder(kind).decode, encoded))


def simulate(layout, world):
    ranks = [layout(rank, world) for rank in range(world)]
    kinds, lists, descriptions = {}, {}, []
    for kind, mesh, coordinate, parameters in ranks:
        if kind not in kinds:
            tensors = _tensors(kind, mesh, coordinate, parameters())
            described = describe([held for held, _ in tensors], {})
            specs = {
                b.cut: tensors[m[0]][1] for b, m in zip(described.description.bundles, described.members, strict=True)
            }
            options = sorted(f"optimizer/model/{name}{names.OPTIONS}" for name in parameters())
            kinds[kind] = SimpleNamespace(tensors=tensors, described=described, specs=specs, options=digest_of(options))
            lists |= described.lists | {kinds[kind].options: options}
        own = kinds[kind].described.description
        cuts = [
            _cut(s, kind, mesh, coordinate) if (s := kinds[kind].specs[n]) else cut for n, cut in enumerate(own.cuts)
        ]
        descriptions.append(plan.Description(cuts, own.bundles))
    wire, leader, saver, loader, judge = Wire(), Clock(), Clock(), Clock(), Clock()
    lists[digest_of(["rng"])] = ["rng"]
    claims = [
        [values.Claim(kinds[kind].options, bytes(16)), values.Claim(digest_of(["rng"]), rank.to_bytes(16))]
        for rank, (kind, *_) in enumerate(ranks)
    ]
    sent = wire.send(descriptions), wire.send([lists]), wire.send(claims)
    del descriptions
    with leader:
        found = plan.survey(wire.receive(sent[0], plan.Description), wire.receive(sent[1], dict[int, list[str]])[0])
        wire.send(found.checks)
        plan.suspects(found, [[0] * len(own) for own in found.checks])
        assigned = plan.assign(found, {})
        wire.send(assigned.shares)
        encoded = [values.Encoded([], b"options", False), values.Encoded([], b"", True)]
        entries, writes = values.plan_values(wire.receive(sent[2], list[values.Claim]), lists, encoded, assigned.tables)
        wire.send(writes)
    tensors = [held for held, _ in kinds[0].tensors]
    with saver:
        plan_files(describe(tensors, {}), assigned.shares[0], tensors, 0, CAP)
    sent = wire.send(
        _written(rank, kinds[kind].described, assigned.shares[rank]) for rank, (kind, *_) in enumerate(ranks)
    )
    with leader:
        files = commit.numbered([f for own in wire.receive(sent, list[commit.Written]) for f in own], assigned.tensors)
        tables = (list(assigned.tables.tilings), list(map(list, assigned.tables.rank_lists)))
        data = manifests.encode(manifests.Manifest("0" * 12, world, assigned.tensors, entries, {}, *tables, files))
    del found, assigned, files, claims, sent, writes
    with loader, uncollected():
        claim, pooled, opened = _plan_load(data, tensors, world)
    taken = {kind: sorted(held.name for held, _ in each.tensors) for kind, each in kinds.items()}
    pooled |= {digest_of(listed): listed for listed in taken.values()}
    claims = {kind: msgspec.structs.replace(claim, taken=digest_of(taken[kind])) for kind in kinds}
    sent = wire.send(claims[kind] for kind, *_ in ranks), wire.send([pooled])
    with judge:
        pooled = wire.receive(sent[1], dict[int, list[str]])[0]
        wire.send(checks.judge(wire.receive(sent[0], checks.Claims), pooled, strict=True))
    return {
        ("plan a save, first rank", "s"): leader.seconds,
        ("plan a save, a rank", "s"): saver.seconds,
        ("plan a load, a rank", "s"): loader.seconds,
        ("plan a load, first rank", "s"): judge.seconds,
        ("manifest", "kB"): len(data) / 1e3,
        ("store traffic a rank", "kB"): wire.bytes / world / 1e3,
        ("files that a rank opens", "count"): len(opened),
    }


def _plan_load(data, tensors, world):
    """A rank's claims, their lists of names, and the files that it would open."""
    catalog = native.catalog_of(open_store("unread"), manifests.decode(data, "manifest"))
    wanted, opened = Wanted(Stored(catalog, 0, world, False), (), False, None), set()
    for held in tensors:
        if held.role is Role.PARAMETER:
            wanted.stored.children(f"optimizer/{held.name}")
        wanted.want_new(held.name, stored := wanted.stored.tensor(held.name), held)
        for piece in wanted.cuts.of(held).pieces:
            opened.update(file.name for file in stored.indexes(piece.box))
    cuts = [wanted.cuts.of(held) for held in tensors]
    claim, lists, _ = checks.claims_of(wanted, walk({"model": 0, "optimizer": 0}, Namer(None)), cuts, "")
    return claim, lists, opened


def _written(rank, described, shares):
    sizes, spans = {}, {}
    for share in shares:
        bundle = described.description.bundles[share.bundle]
        listed = share.selection.of(described.lists[bundle.names])[share.first :: share.step]
        kind = KIND_OF[bundle.role]
        sizes[kind] = sizes.get(kind, 0) + len(listed) * share.piece.box.numel * dtypes.BY_NAME[bundle.dtype].itemsize
        spans.setdefault(kind, []).extend((listed[0], listed[-1]))
    sizes[manifests.VALUES], spans[manifests.VALUES] = 15_000, ["rng"]
    return [
        (
            manifests.File(kind, rank, part, min(size + 9000, CAP), 8192, 1 << 20, "0" * 32),
            min(spans[kind]),
            max(spans[kind]),
        )
        for kind, size in sizes.items()
        for part in range(math.ceil(size / CAP))
    ]


def simulate_dcp(layout, world):
    from torch.distributed.checkpoint import DefaultSavePlanner, metadata, planner

    properties, plans, parameters_of = metadata.TensorProperties(torch.float32), [], {}
    for kind, mesh, coordinate, parameters in (layout(rank, world) for rank in range(world)):
        items = []
        for name, spec in (parameters_of.get(kind) or parameters_of.setdefault(kind, parameters())).items():
            for piece in _cut(spec, kind, mesh, coordinate).pieces:
                chunk = metadata.ChunkStorageMetadata(torch.Size(piece.box.offset), torch.Size(piece.box.shape))
                data = planner.TensorWriteData(chunk, properties, torch.Size(spec[0]))
                for key in (f"model.{name}", f"optimizer.{name}.exp_avg", f"optimizer.{name}.exp_avg_sq"):
                    items.append(
                        planner.WriteItem(
                            metadata.MetadataIndex(key, chunk.offsets), planner.WriteItemType.SHARD, tensor_data=data
                        )
                    )
        plans.append(pickle.dumps(planner.SavePlan(items, planner_data={})))
    leader, loader, saver = Clock(), Clock(), DefaultSavePlanner()
    saver.set_up_planner({}, is_coordinator=True)
    with leader:
        replies, described = saver.create_global_plan([pickle.loads(each) for each in plans])
        replies, data = [pickle.dumps(reply) for reply in replies], pickle.dumps(described)
    with loader:
        pickle.loads(data)
    return {
        ("plan a save, first rank", "s"): leader.seconds,
        ("plan a load, a rank", "s"): loader.seconds,
        ("manifest", "kB"): len(data) / 1e3,
        ("store traffic a rank", "kB"): sum(map(len, plans + replies)) / world / 1e3,
    }


def main(out):
    for name, layout, dcp_reaches in (("Llama 405B", llama_405b, 1024), ("256 experts", experts_256, 64)):
        for world in (64, 1024, 16384):
            theirs = simulate_dcp(layout, world) if world <= dcp_reaches else {}
            for (task, unit), value in simulate(layout, world).items():
                found = {"dcheckpoint": value} | ({"DCP": theirs[task, unit]} if (task, unit) in theirs else {})
                add_row(out, "Simulated scale", name, task, found, unit, world)


if __name__ == "__main__":
    main(sys.argv[2])
