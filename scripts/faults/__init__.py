"""The fault campaign that scripts/chaos runs."""
