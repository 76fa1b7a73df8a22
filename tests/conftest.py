import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("GIOU_RCNN_TEST_DATA")
    if not folder:
        pytest.skip("GIOU_RCNN_TEST_DATA does not name the folder of real data sets")
    return Path(folder).resolve()
