"""The native format's manifest. docs/format.md describes it. Reading one needs no torch."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
import xxhash

from dcheckpoint.errors import CheckpointError, DamagedError, NotFoundError
from dcheckpoint.formats import name_patterns
from dcheckpoint.sharding.parting import Parting
from dcheckpoint.sharding.tiling import Tiling
from dcheckpoint.sizes import GIB, MIB, format_size
from dcheckpoint.state.notes import CLASS
from dcheckpoint.state.roles import Role
from dcheckpoint.storage import ALIGNMENT, Store

NAME = "manifest.json"
JOURNAL = "journal"
"""The folder that marks the root of a run."""

FORMAT = "dcheckpoint"
VERSION = 2
"""The newest that this release reads. A manifest has the lowest version whose readers understand all of it."""
SIZE_LIMIT = 1 * GIB
MAX_BLOCK = 1 * MIB
MAX_RANKS = 1 << 20
MAX_NAMES = 5_000_000
MAX_NAME_TEXT = 512 * MIB

_PLAIN_NAME_TEXT = 2 * MIB  # up to here, names are written out, which is quicker and easier to read

VALUES = "values"
"""The kind of file that holds plain values. The other kinds hold tensors."""

WEIGHTS_ONLY = "weights_only"
"""The note that marks a converted published model, which may lack tied twins or a prefix."""

NAN = "nan"
"""The note that names some of the weights which hold NaN. It is absent if nobody looked."""

DATA_FILE = re.compile(r"(model|frozen|optimizer|values)-\d{5,}-\d+-(?P<id>[0-9a-f]{12})\.safetensors")
"""The names of data files. `id` is that of the save which wrote the file."""


class File(msgspec.Struct, frozen=True, array_like=True, gc=False):
    kind: str
    rank: int
    part: int
    size: int
    header: int
    """The bytes before the first tensor."""
    block: int
    hash: str
    first: int = 0
    last: int = -1
    """It holds boxes of no tensors but those from `first` to `last`, in the order of all tensor names."""

    def name(self, save_id: str) -> str:
        return f"{self.kind}-{self.rank:05}-{self.part}-{save_id}.safetensors"


_Patterns = list[Annotated[name_patterns.Pattern, msgspec.Meta(max_length=64)]]
"""Further names of a group. `encode` makes these, and `decode` puts them back among its sorted `names`."""


class Tensors(msgspec.Struct, frozen=True, omit_defaults=True):
    """Tensors that are stored alike. `writers` and `owners` are indices into `Manifest.rank_lists`."""

    names: list[str]
    dtype: str
    role: Role
    tiling: int
    writers: int
    """The rank that wrote each cell of the tiling."""
    owners: int | None = None
    """For each rank, the lowest rank that held the same, or -1 if it held none."""
    differs: bool = False
    """Whether there are several owners. Each then wrote all that it held."""
    placements: tuple[int | None, ...] | None = None
    parting: Parting | None = None
    patterns: _Patterns = []
    drifted: bool = False
    """Whether the versions are a DTensor's `Replicate` copies, of which the lowest rank's can stand for all."""
    seating: int | None = None
    """A digest of each holder's place on the mesh and in the splits. None if that was not recorded."""


class Values(msgspec.Struct, frozen=True, omit_defaults=True):
    """Names that have the same value. It is `data`, or else in each owner's values file under the least name."""

    names: list[str]
    data: bytes | None = None
    owners: int | None = None
    """As for tensors. None means that all ranks held what rank 0 did."""
    patterns: _Patterns = []


_Group = TypeVar("_Group", Tensors, Values)


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    world_size: int
    tensors: list[Tensors]
    values: list[Values]
    aliases: dict[str, str]
    """Further names of tied tensors."""
    tilings: list[Tiling]
    rank_lists: list[list[int]]
    files: list[File]
    notes: dict[str, Any] = {}
    """JSON that belongs to whoever saved, such as the manager's step and metrics."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class _Version(msgspec.Struct):
    format: str
    version: int


class _Envelope(_Version):
    checksum: str
    body: msgspec.Raw


def encode(manifest: Manifest) -> bytes:
    """Refuses what `decode` would."""
    if _name_text(manifest) > _PLAIN_NAME_TEXT:
        tensors, values = list(map(_factored, manifest.tensors)), list(map(_factored, manifest.values))
        manifest = msgspec.structs.replace(manifest, tensors=tensors, values=values)
        _name_text(manifest)
    body = msgspec.json.encode(manifest)
    version = 2 if CLASS.encode() in body else 1
    data = msgspec.json.encode(_Envelope(FORMAT, version, xxhash.xxh3_128_hexdigest(body), msgspec.Raw(body))) + b"\n"
    if len(data) > SIZE_LIMIT:
        raise CheckpointError(f"the manifest would be larger than {format_size(SIZE_LIMIT)}")
    return data


def _name_text(manifest: Manifest) -> int:
    """A bound on the characters of all names, which must be within the limits."""
    groups: list[Tensors | Values] = [*manifest.tensors, *manifest.values]
    extents = [(len(group.names), sum(map(len, group.names))) for group in groups]
    extents += [name_patterns.extent(pattern) for group in groups for pattern in group.patterns]
    text = sum(characters for _, characters in extents)
    if sum(count for count, _ in extents) > MAX_NAMES or text > MAX_NAME_TEXT:
        raise CheckpointError(
            f"a checkpoint holds at most {MAX_NAMES:,} names, of {format_size(MAX_NAME_TEXT)} in all, and this has more"
        )
    return text


def _factored(group: _Group) -> _Group:
    names, patterns = name_patterns.factor(group.names)
    return msgspec.structs.replace(group, names=names, patterns=patterns)


def _expanded(group: _Group) -> _Group:
    names = group.names + [name for pattern in group.patterns for name in name_patterns.expand(pattern)]
    return msgspec.structs.replace(group, names=sorted(names), patterns=[])


def decode(data: bytes, where: str) -> Manifest:
    """Raises `DamagedError` unless `data` is a whole manifest, or says that a newer release wrote it."""
    try:
        text = data.decode("utf-8-sig")
        head = msgspec.json.decode(text, type=_Version)
        if head.format == FORMAT and head.version > VERSION:
            raise CheckpointError(
                f"{where} has format version {head.version}, which is newer than this release reads "
                f"({VERSION}): upgrade dcheckpoint"
            )
        envelope = msgspec.json.decode(text, type=_Envelope)
        if head.format != FORMAT or head.version < 1:
            raise DamagedError(f"{where} is damaged: it says format {head.format!r}, version {head.version}")
        if xxhash.xxh3_128_hexdigest(msgspec.json.format(envelope.body, indent=-1)) != envelope.checksum:
            raise DamagedError(f"{where} is damaged: its checksum does not match")
        manifest = msgspec.json.decode(envelope.body, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"{where} is damaged: {error}") from error
    _name_text(manifest)
    tensors, values = list(map(_expanded, manifest.tensors)), list(map(_expanded, manifest.values))
    manifest = msgspec.structs.replace(manifest, tensors=tensors, values=values)
    if not _is_sound(manifest):
        raise DamagedError(f"{where} is damaged: its parts contradict one another")
    return manifest


def read(store: Store) -> Manifest:
    """The manifest of the checkpoint in `store`. Raises `NotFoundError` if there is none."""
    return decode(store.read(NAME, SIZE_LIMIT), store.where(NAME))


def reread(store: Store, save_id: str | None) -> Manifest:
    """Read the manifest of a checkpoint that was opened earlier. Raises `NotFoundError` if that save is gone."""
    advice = "while it was being read. Read a newer one, or have the job that saves keep its checkpoints for longer"
    try:
        manifest = read(store)
    except NotFoundError:
        raise NotFoundError(f"the checkpoint at {store.url} was removed {advice}") from None
    if manifest.id != save_id:
        raise NotFoundError(f"the checkpoint at {store.url} was replaced by another save {advice}")
    return manifest


def _is_sound(manifest: Manifest) -> bool:
    lists, tilings = manifest.rank_lists, manifest.tilings
    names = [name for group in manifest.tensors for name in group.names]
    known = set(names)

    def has(index: int | None, length: int) -> bool:
        return index is None or (0 <= index < len(lists) and len(lists[index]) == length)

    return (
        0 < manifest.world_size <= MAX_RANKS
        and len(known) == len(names)
        and known.issuperset(manifest.aliases.values())
        and all(tiling.is_sound() for tiling in tilings)
        and all(0 <= g.tiling < len(tilings) and has(g.writers, tilings[g.tiling].count) for g in manifest.tensors)
        and all(has(g.owners, manifest.world_size) and not (g.differs and g.owners is None) for g in manifest.tensors)
        and all(g.parting.is_sound(tilings[g.tiling].shape) for g in manifest.tensors if g.parting)
        and all(g.names and has(g.owners, manifest.world_size) for g in manifest.values)
        and all(
            DATA_FILE.fullmatch(f.name(manifest.id))
            and 8 < f.header < f.size
            and 0 < f.block <= MAX_BLOCK
            and f.block % ALIGNMENT == 0
            for f in manifest.files
        )
    )
