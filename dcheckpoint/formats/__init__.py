"""One module per format, each of which gives a `Catalog`. Importing this package imports no torch."""
