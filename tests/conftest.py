import os

import cloudpickle
import pytest
from hypothesis import settings

from tests.support.s3 import s3  # noqa: F401

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _test_functions_travel_by_value(request):
    """Ranks then need not import the test's module, and all that it imports."""
    cloudpickle.register_pickle_by_value(request.module)
