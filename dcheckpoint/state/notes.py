"""The note that makes a checkpoint one of version 2. It is apart from `forms.py` because a manifest needs no torch."""

CLASS = "/%class"
"""`NAME/%class`: the name of the class whose instance is stored as the data at NAME."""
