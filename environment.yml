# For CPU and CUDA alike: the solver takes CUDA builds where it finds a driver, or CONDA_OVERRIDE_CUDA.
name: giou_rcnn
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10
  - torchvision
  - fvcore
  - pycocotools
  - setuptools<82  # detectron2.model_zoo imports pkg_resources
  - filelock
  - huggingface_hub
  - jinja2
  - matplotlib-base
  - msgspec
  - numba
  - onnx
  - onnxruntime
  - pillow
  - safetensors
  - scipy
  - shapely  # fvcore crops polygons with it
  - tensorboard
  - tqdm
  # To install and check the project.
  - editables
  - hatchling
  - hypothesis
  - mypy
  - pip
  - pytest
  - pytest-xdist
  - ruff
