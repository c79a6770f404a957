"""Every use of a private torch name. tests/test_torch_private.py holds each to what is assumed here."""
