"""Where a rank's tensors sit in the global ones. Pure: no I/O."""
