"""Live objects as named entries: modules, optimizers, schedulers, RNG streams and plain values."""
