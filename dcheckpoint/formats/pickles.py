"""Reading a pickle as data: nothing that it names is imported or called.

The standard unpickler will not do, even with `find_class` replaced. Five bytes make it allocate
gigabytes for its memo, and a deeply nested key overflows the C stack when it is hashed.
"""

import codecs
import io
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from dcheckpoint.errors import CheckpointError

Calls = Mapping[str, Callable[..., Any]]

_STACK_LIMIT = 4_000_000
_KEY_LIMIT = 256
_LONG_TEXT = 1 << 20
_ENCODE = "_codecs.encode"
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_CONTAINERS = (str, bytes, tuple, list, dict)

_U32 = struct.Struct("<I").unpack_from
_NUMBERS = {ord(op): struct.Struct(code) for op, code in {"J": "<i", "M": "<H", "G": ">d"}.items()}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
_EMPTY = {0x7D: dict, 0x5D: list, 0x8F: set}


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


# For each opcode that a length follows: the bytes of that length, and what the data after it is.
_SIZED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8C: (1, _text),
    0x8D: (8, _text),
    0x55: (1, _text),
    0x54: (4, _text),
    0x43: (1, bytes),
    0x42: (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytearray),
    0x8A: (1, _integer),
    0x8B: (4, _integer),
}


class Record:
    """What a pickle says of an object: the name of its class, and what it would be built from.

    `args` is None for the class or function itself.
    """

    __slots__ = ("args", "entries", "items", "name", "state")

    def __init__(self, name: str, args: tuple[Any, ...] | None = None) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.items: dict[Any, Any] | None = None
        self.entries: list[Any] | None = None


class UnfinishedError(ValueError):
    """The bytes end before the pickle does."""


def _keys(keys: Any) -> Any:
    """`keys`, if each is quick to hash."""
    for key in keys:
        if type(key) is not str:
            parts = [key]
            for part in parts:
                if type(part) in (tuple, frozenset):
                    parts += part
                if len(parts) > _KEY_LIMIT or (type(part) is int and part.bit_length() > 128):
                    raise ValueError("a key is too large")
    return keys


def _set_items(target: Any, flat: list[Any]) -> None:
    if type(target) is Record:
        target.items = target = target.items or {}
    if not isinstance(target, dict):
        raise TypeError("items are set on what is no dict")
    target.update(zip(_keys(flat[::2]), flat[1::2], strict=True))


def _extend(target: Any, entries: list[Any]) -> None:
    if type(target) is Record:
        target.entries = target = target.entries or []
    list.extend(target, entries)


def _ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    _keys([key for key, _ in pairs])
    return OrderedDict(pairs)


def _latin1(text: str | bytes, encoding: str) -> bytes | Record:
    if encoding not in ("latin1", "latin-1"):
        return Record(_ENCODE, ())
    return text if isinstance(text, bytes) else text.encode("latin1")


def _spelled_bytes(text: memoryview) -> bytes:
    """Protocol 2 writes bytes as text that is to be encoded. This gives the bytes without holding all of that text."""
    decoder, output = codecs.getincrementaldecoder("utf-8")(), io.BytesIO()
    for at in range(0, len(text), _LONG_TEXT):
        output.write(decoder.decode(text[at : at + _LONG_TEXT]).encode("latin1"))
    return output.getvalue()


_BUILT_IN: Calls = {
    "collections.OrderedDict": _ordered_dict,
    "builtins.set": lambda items=(): set(_keys(items)),
    "builtins.frozenset": lambda items=(): frozenset(_keys(items)),
    _ENCODE: _latin1,
    "copyreg._reconstructor": lambda kind, *_: Record(kind.name, ()),
}


def _named(module: str, name: str) -> Record:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise TypeError("a class has no proper name")
    return Record(f"{_PYTHON_2.get(module, module)}.{name}")


def parse(
    data: bytes, where: str, at: int = 0, calls: Calls | None = None, persistent: Callable[[Any], Any] | None = None
) -> tuple[Any, int]:
    """The object of the pickle that starts at `at`, and where that pickle ends.

    It is made of built-in values, what `persistent` and the functions in `calls` gave, and a `Record` for
    all else. It may hold cycles. Bad data raises one of `source.MALFORMED`.
    """
    known = {**_BUILT_IN, **(calls or {})}
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    push, pop, end = stack.append, stack.pop, len(data)
    # Arguments can be reused from the memo, so without a budget a small pickle could copy without end.
    budget = 8 * end

    def marked() -> list[Any]:
        start = marks.pop()
        items = stack[start:]
        del stack[start:]
        return items

    try:
        while True:  # the opcodes are tried from the most frequent down
            op = data[at]
            at += 1
            if op == 0x94:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif op == 0x68:  # BINGET
                push(memo[data[at]])
                at += 1
            elif op == 0x72:  # LONG_BINPUT
                memo[_U32(data, at)[0]] = stack[-1]
                at += 4
            elif op == 0x4B:  # BININT1
                push(data[at])
                at += 1
            elif op == 0x6A:  # LONG_BINGET
                push(memo[_U32(data, at)[0]])
                at += 4
            elif op == 0x28:  # MARK
                marks.append(len(stack))
            elif 0x85 <= op <= 0x87:  # TUPLE1 to TUPLE3
                last = pop()
                if op == 0x85:
                    push((last,))
                else:
                    second = pop()
                    push((second, last) if op == 0x86 else (pop(), second, last))
            elif op == 0x52 or op == 0x81:  # REDUCE, NEWOBJ
                args, callee = pop(), pop()
                if type(args) is not tuple:
                    raise TypeError("arguments are no tuple")
                if (call := known.get(callee.name)) is None:
                    push(Record(callee.name, args))
                    continue
                if args and isinstance(args[0], _CONTAINERS) and (budget := budget - len(args[0])) < 0:
                    raise CheckpointError(f"{where} is refused: its pickle expands far beyond its size")
                push(call(*args))
            elif op in _CONSTANTS:
                push(_CONSTANTS[op])
            elif op in _EMPTY:
                push(_EMPTY[op]())
                if len(stack) > _STACK_LIMIT:
                    raise CheckpointError(f"{where} is refused: its pickle nests beyond the limit")
            elif op == 0x62:  # BUILD
                state = pop()
                if type(stack[-1]) is Record:
                    stack[-1].state = state
                elif type(stack[-1]) is not OrderedDict:  # a state dict's `_metadata` is of no use here
                    raise TypeError("a plain value is given a state")
            elif op == 0x75:  # SETITEMS
                items = marked()
                _set_items(stack[-1], items)
            elif op == 0x58:  # BINUNICODE
                start = at + 4
                at = start + _U32(data, at)[0]
                spells_bytes = at - start > _LONG_TEXT and getattr(stack[-1] if stack else None, "name", "") == _ENCODE
                push(_spelled_bytes(memoryview(data)[start:at]) if spells_bytes else _text(data[start:at]))
            elif op in _NUMBERS:
                push(_NUMBERS[op].unpack_from(data, at)[0])
                at += _NUMBERS[op].size
            elif op == 0x74:  # TUPLE
                push(tuple(marked()))
            elif op == 0x71:  # BINPUT
                memo[data[at]] = stack[-1]
                at += 1
            elif op == 0x51 and persistent:  # BINPERSID
                push(persistent(pop()))
            elif op in _SIZED:
                width, convert = _SIZED[op]
                start = at + width
                at = start + int.from_bytes(data[at:start], "little")
                push(convert(data[start:at]))
            elif op == 0x73:  # SETITEM
                value, key = pop(), pop()
                _set_items(stack[-1], [key, value])
            elif op == 0x65 or op == 0x61:  # APPENDS, APPEND
                items = marked() if op == 0x65 else [pop()]
                _extend(stack[-1], items)
            elif op == 0x63:  # GLOBAL
                module, at = _line(data, at)
                name, at = _line(data, at)
                push(_named(module, name))
            elif op == 0x93:  # STACK_GLOBAL
                name = pop()
                push(_named(pop(), name))
            elif op == 0x92:  # NEWOBJ_EX
                _, args = pop(), pop()
                push(Record(pop().name, args if type(args) is tuple else ()))
            elif op == 0x90:  # ADDITEMS
                items = marked()
                set.update(stack[-1], _keys(items))
            elif op == 0x91:  # FROZENSET
                push(frozenset(_keys(marked())))
            elif op == 0x49 or op == 0x4C:  # INT, LONG
                digits, at = _line(data, at)
                push(digits == "01" if digits in ("00", "01") else int(digits.removesuffix("L")))
            elif op == 0x30:  # POP
                pop()
            elif op == 0x31:  # POP_MARK
                marked()
            elif op == 0x80 or op == 0x95:  # PROTO, FRAME
                at += 1 if op == 0x80 else 8
            elif op == 0x2E:  # STOP
                return pop(), at
            else:
                raise ValueError(f"its pickle has the unknown instruction {op:#x} at byte {at - 1}")
    except (IndexError, struct.error):
        if at + 8 > end:
            raise UnfinishedError("its pickle is cut short") from None
        raise


def _line(data: bytes, at: int) -> tuple[str, int]:
    stop = data.find(b"\n", at)
    if stop < 0:
        raise UnfinishedError("its pickle is cut short")
    return _text(data[at:stop]), stop + 1
