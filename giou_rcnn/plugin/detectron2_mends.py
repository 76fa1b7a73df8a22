"""What the Python files of Detectron2 0.6 need, to run on today's libraries without their compiled part.

The files themselves are mended, as they are installed, because other people's programs import them too.
"""

from pathlib import Path
from typing import NamedTuple

from giou_rcnn.errors import UserError


class Mend(NamedTuple):
    reason: str
    file: str
    old: str
    new: str
    times: int = 1


_IMPORT_FVCORE = """\
import torch

# Added by giou-rcnn install-detectron2: fvcore.nn scripts two losses as it is imported.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function
    try:
        import fvcore.nn
    finally:
        del torch.jit.script

from .utils.env import setup_environment
"""

MENDS = (
    Mend(
        "torch has no jit.script, which fvcore.nn calls as it is imported",
        "__init__.py",
        "from .utils.env import setup_environment\n",
        _IMPORT_FVCORE,
    ),
    Mend("torch has no jit.script", "modeling/box_regression.py", "@torch.jit.script\n", "", times=2),
    Mend("setuptools has no pkg_resources", "model_zoo/model_zoo.py", "import pkg_resources\n", ""),
    Mend(
        "setuptools has no pkg_resources",
        "model_zoo/model_zoo.py",
        'pkg_resources.resource_filename(\n        "detectron2.model_zoo", ',
        "os.path.join(\n        os.path.dirname(__file__), ",
    ),
    Mend(
        "the fast COCO evaluation is in _C, and pycocotools gives the same numbers",
        "evaluation/coco_evaluation.py",
        "use_fast_impl=True,",
        "use_fast_impl=False,",
        times=2,
    ),
)

# Four modules import _C whether or not they use it, and `collect_env_info` describes it.
ABSENT_EXTENSION = '''\
"""Written by giou-rcnn install-detectron2, in place of the compiled extension."""


def get_compiler_version():
    return "none: the compiled extension is not installed"


get_cuda_version = get_compiler_version


def has_cuda():
    return False


def __getattr__(name):
    raise AttributeError(f"{name} needs Detectron2's compiled extension, which is not installed")
'''


def mend(package: Path) -> None:
    """Edit the `detectron2` folder. A file that is not as a mend expects stops the installation."""
    for reason, file, old, new, times in MENDS:
        text = (package / file).read_text("utf-8")
        if text.count(old) != times:
            raise UserError(
                f"Cannot mend detectron2/{file} ({reason}): it holds {old!r} {text.count(old)} times, "
                f"not {times}."
            )
        (package / file).write_text(text.replace(old, new), "utf-8")
    (package / "_C.py").write_text(ABSENT_EXTENSION, "utf-8")
