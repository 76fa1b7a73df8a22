"""Put the Python files of conda-forge's Detectron2 into this interpreter's environment.

The compiled part stays out: that is what ties a build to one Python, one torch and one platform.
"""

import asyncio
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import rattler
from rattler.package_streaming import download_and_extract

from giou_rcnn.errors import UserError
from giou_rcnn.plugin.detectron2_mends import mend

ARCHIVE = "linux-64/detectron2-0.6-cpu_py312hb2e3543_17.conda"
SHA256 = "dd36f23f76022c9167b60bd8660d040a84f27f6782fdfb24359fad468b661583"
_FILES_IN_ARCHIVE = "lib/python3.12/site-packages"
_PACKAGE, _METADATA = "detectron2", "detectron2-0.6.dist-info"
_INSTALLER = "giou-rcnn\n"


def download(folder: Path) -> Path:
    """Unpack the archive in `folder`, and return the folder that holds its Python package."""
    url = f"{rattler.Channel('conda-forge').base_url.rstrip('/')}/{ARCHIVE}"
    try:
        digest, _ = asyncio.run(download_and_extract(rattler.Client(), url, folder))
    except Exception as error:  # rattler's errors share no base class
        raise UserError(f"Cannot download {url}: {error}") from error
    if digest.hex() != SHA256:
        raise UserError(f"{url} is not the file that was tested: its SHA-256 is {digest.hex()}")
    return folder / _FILES_IN_ARCHIVE


def install() -> str:
    """Return what was done. A Detectron2 that someone else installed is left as it is."""
    site = Path(sysconfig.get_path("purelib"))
    installer = site / _METADATA / "INSTALLER"
    present = find_spec(_PACKAGE)
    if present and present.origin and not (installer.is_file() and installer.read_text() == _INSTALLER):
        return f"This environment has its own Detectron2, which is kept: {Path(present.origin).parent}"
    # Beside its destination, so that the finished package arrives by one rename.
    with tempfile.TemporaryDirectory(dir=site, prefix=".detectron2-") as scratch:
        staged = download(Path(scratch))
        for compiled in [*staged.rglob("*.so"), *staged.rglob("*.pyc")]:
            compiled.unlink()
        mend(staged / _PACKAGE)
        _check_imports(staged)
        _write_metadata(staged)
        for name in _METADATA, _PACKAGE:
            shutil.rmtree(site / name, ignore_errors=True)
            (staged / name).rename(site / name)
    return f"Installed Detectron2 0.6, without its compiled extension, in {site / _PACKAGE}"


def _check_imports(staged: Path) -> None:
    """The mends also depend on torch and fvcore, which may have changed."""
    code = "import detectron2.engine, detectron2.model_zoo"
    result = subprocess.run([sys.executable, "-B", "-c", code], cwd=staged, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"The mended Detectron2 does not import beside these libraries:\n{result.stderr}")


def _write_metadata(staged: Path) -> None:
    """So that pip can list and uninstall it. The original's requirements name releases of 2021."""
    metadata = staged / _METADATA
    (metadata / "direct_url.json").unlink()
    (metadata / "METADATA").write_text("Metadata-Version: 2.4\nName: detectron2\nVersion: 0.6\n")
    (metadata / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    (metadata / "INSTALLER").write_text(_INSTALLER)
    (metadata / "RECORD").touch()  # it lists itself
    files = (path for name in (_PACKAGE, _METADATA) for path in (staged / name).rglob("*") if path.is_file())
    (metadata / "RECORD").write_text("".join(f"{path.relative_to(staged)},,\n" for path in sorted(files)))
