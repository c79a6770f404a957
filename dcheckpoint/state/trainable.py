"""`Trainable`: saving a module without its frozen base."""

from torch import nn

from dcheckpoint.errors import CheckpointError


class Trainable:
    """A module without its frozen parameters, such as an adapter on a base that is loaded from elsewhere."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise CheckpointError(f"Trainable takes a module, not a {type(module).__name__}")
        self.module = module
