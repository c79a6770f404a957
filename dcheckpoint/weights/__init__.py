"""An opened checkpoint, and the views of it."""
