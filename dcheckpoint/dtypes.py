"""Element types: their safetensors names, and which casts lose nothing."""

import torch

BY_NAME: dict[str, torch.dtype] = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
NAME_OF = {dtype: name for name, dtype in BY_NAME.items()}

BITS_AS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""By element size, a type whose copies keep every bit and work on every device."""


def label(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def holds(target: torch.dtype, source: torch.dtype) -> bool:
    """Whether `target` can hold every value of `source` exactly."""
    if target == source:
        return True
    if torch.float4_e2m1fn_x2 in (target, source) or target == torch.bool:
        return False
    if source == torch.bool:
        return target != torch.float8_e8m0fnu
    if source.is_complex and not target.is_complex:
        return False
    inexact = target.is_floating_point or target.is_complex
    if source.is_floating_point or source.is_complex:
        if not inexact or target.itemsize <= source.itemsize:
            return False
        wide, narrow = torch.finfo(target), torch.finfo(source)
        return wide.eps <= narrow.eps and wide.max >= narrow.max
    whole = torch.iinfo(source)
    if inexact:
        return whole.max <= 2 / torch.finfo(target).eps
    return torch.iinfo(target).min <= whole.min and whole.max <= torch.iinfo(target).max
