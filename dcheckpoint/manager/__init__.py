"""A run's steps: saving, resuming, retention, the archive and preemption. Importing this brings no torch."""
