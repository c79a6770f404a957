"""What a tensor is to its owner."""

import enum


class Role(enum.StrEnum):
    PARAMETER = "parameter"
    FROZEN = "frozen"
    """A parameter that needs no gradient."""
    BUFFER = "buffer"
    MOMENT = "moment"
    """Optimizer state that is shaped like its parameter."""
    LOCAL_MOMENT = "local moment"
    """The same, held as a plain tensor although the parameter is a DTensor."""
    MASTER = "master"
    """The copy of a parameter that the optimizer updates."""
    STATE = "state"
    """Any other optimizer state."""
    LOOSE = "loose"
    """Anything else, and any tensor whose format does not say."""


PARAMETERS = frozenset({Role.PARAMETER, Role.FROZEN})
MOMENTS = frozenset({Role.MOMENT, Role.LOCAL_MOMENT, Role.MASTER})
