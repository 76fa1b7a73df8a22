import os
from contextlib import nullcontext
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


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with train.json, val.json and their images."""
    from giou_rcnn.data.synthetic import generate_shapes

    folder = tmp_path_factory.mktemp("shapes")
    generate_shapes(folder, "train", 11, seed=1, size=64)
    generate_shapes(folder, "val", 6, seed=2, size=64)
    return folder


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    from tiny import save_backbone

    return save_backbone(tmp_path_factory.mktemp("weights") / "backbone.pth")


@pytest.fixture
def train(shapes, backbone, tmp_path):
    from tiny import Launcher

    return Launcher(shapes, backbone, tmp_path / "run")


@pytest.fixture
def cuda(monkeypatch):
    """Builds the tests' models on the GPU, or on a pretend one. `pytest -k cuda` runs these tests."""
    import tiny
    import torch
    from pretend_cuda import pretend_cuda
    from speed import tiny_models

    monkeypatch.setitem(tiny.NARROW, "MODEL.DEVICE", "cuda")
    monkeypatch.setitem(tiny.NARROW_YOLO, "MODEL.DEVICE", "cuda")
    monkeypatch.setitem(tiny_models.NARROW, "DEVICE", "cuda")
    # TF32 would round fp32 convolutions beyond the tests' tolerances.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with nullcontext() if torch.cuda.is_available() else pretend_cuda():
        yield "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
