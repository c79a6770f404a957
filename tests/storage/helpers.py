import mmap
import random
import traceback

from dcheckpoint.storage import ALIGNMENT
from dcheckpoint.threads import run_all


def noise(size, seed=0):
    """Bytes whose period divides no part or page, so that a misplaced one shows."""
    block = random.Random(seed).randbytes(min(size, 100_003) or 1)
    return (block * (size // len(block) + 1))[:size]


def aligned(size):
    return memoryview(mmap.mmap(-1, size + ALIGNMENT))


def write_file(store, name, data):
    """Write as the save engine does: aligned parts with slack, from several threads."""
    writer, part = store.create(name, len(data)), store.part_size(len(data))

    def write(offset, _):
        piece = data[offset : offset + part]
        buffer = aligned(len(piece))
        buffer[: len(piece)] = piece
        writer.write(buffer, offset, len(piece))

    try:
        run_all(range(0, len(data), part), write, store.concurrency)
        writer.finish()
    except BaseException:
        writer.abort()
        raise
    store.sync()


def read_file(store, name, size):
    buffer = aligned(size)
    with store.open(name) as reader:
        run_all(
            range(0, size, store.read_size),
            lambda at, _: reader.read_into(buffer[at:], at, min(store.read_size, size - at)),
            store.concurrency,
        )
    return bytes(buffer[:size])


def names(store, recursive=False):
    return [entry.name for entry in store.list(recursive)]


def everything_in(error):
    """The text of an error and of all that is chained to it, even where a traceback would hide that."""
    text = ""
    while error:
        text += "".join(traceback.format_exception_only(error)) + repr(error)
        error = error.__cause__ or error.__context__
    return text
