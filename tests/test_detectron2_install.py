"""`install-detectron2` into an empty environment, from a small archive that a local server offers."""

import functools
import hashlib
import http.server
import importlib.machinery
import subprocess
import sys
import tarfile
import threading
import types
import venv

import pytest

from giou_rcnn.cli import main
from giou_rcnn.plugin import detectron2_install
from giou_rcnn.plugin.detectron2_mends import MENDS


class Channel:
    """Its package has just the text that the mends look for, in strings so that it imports."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.files = {"engine.py": "", "_C.cpython-312-x86_64-linux-gnu.so": ""}
        for mend in MENDS:
            self.files[mend.file] = self.files.get(mend.file, "") + f"'''\n{mend.old * mend.times}\n'''\n"

    def publish(self):
        site = self.folder / "package" / detectron2_install._FILES_IN_ARCHIVE
        files = {f"detectron2/{name}": text for name, text in self.files.items()}
        for name, text in (files | {"detectron2-0.6.dist-info/direct_url.json": "{}"}).items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_text(text)
        archive = self.folder / detectron2_install.ARCHIVE
        with tarfile.open(archive, "w:bz2") as tar:
            tar.add(self.folder / "package/lib", "lib")
        self.monkeypatch.setattr(
            detectron2_install, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest()
        )


@pytest.fixture
def channel(tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = types.SimpleNamespace(base_url=f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr("rattler.Channel", lambda name: address)
        monkeypatch.setattr(detectron2_install, "ARCHIVE", "detectron2-0.6-0.tar.bz2")
        yield Channel(tmp_path, monkeypatch)
        server.shutdown()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The site-packages of tmp_path/venv, which the installer takes for its own."""
    venv.create(tmp_path / "venv", symlinks=True)
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    monkeypatch.setattr(detectron2_install, "sysconfig", types.SimpleNamespace(get_path=lambda name: site))
    monkeypatch.setattr(
        detectron2_install,
        "find_spec",
        lambda name: importlib.machinery.PathFinder().find_spec(name, [str(site)]),
    )
    return site


def install():
    importlib.invalidate_caches()
    return main(["install-detectron2"])


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_pip_lists_and_uninstalls_it(channel, site, tmp_path):
    def pip(*arguments):
        command = [sys.executable, "-m", "pip", "--python", tmp_path / "venv", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    channel.publish()
    assert install() == 0
    assert not list(site.rglob("*.so"))
    assert "pkg_resources" not in (site / "detectron2/model_zoo/model_zoo.py").read_text()
    assert pip("list", "--format", "freeze") == "detectron2==0.6\n"
    pip("uninstall", "--yes", "detectron2")
    assert not list(site.iterdir())


@pytest.mark.parametrize("times", [0, 2], ids=["gone", "doubled"])
def test_a_changed_file_stops_the_installation(channel, site, capsys, times):
    mend = MENDS[-1]
    channel.files[mend.file] = channel.files[mend.file].replace(mend.old, mend.old * times)
    channel.publish()
    assert install() == 1
    assert f"Cannot mend detectron2/{mend.file} ({mend.reason})" in capsys.readouterr().err
    assert not list(site.iterdir())


def test_a_wrong_checksum_is_refused(channel, site, monkeypatch, capsys):
    channel.publish()
    monkeypatch.setattr(detectron2_install, "SHA256", "0" * 64)
    assert install() == 1
    assert "not the file that was tested" in capsys.readouterr().err
    assert not list(site.iterdir())


def test_a_failed_download_is_named(channel, site, capsys):
    assert install() == 1
    assert "Cannot download" in capsys.readouterr().err
    assert not list(site.iterdir())


def test_our_own_copy_is_replaced_only_by_one_that_imports(channel, site, capsys):
    channel.publish()
    assert install() == 0
    before = files_in(site)
    channel.files["engine.py"] = "import a_library_that_has_gone"
    channel.publish()
    assert install() == 1
    assert "a_library_that_has_gone" in capsys.readouterr().err
    assert files_in(site) == before

    channel.files["engine.py"] = "newer = True"
    channel.publish()
    assert install() == 0
    assert (site / "detectron2/engine.py").read_text() == "newer = True"


def test_someone_elses_detectron2_is_kept(channel, site, capsys):
    channel.publish()
    for name, text in ("detectron2/__init__.py", "theirs"), ("detectron2-0.6.dist-info/INSTALLER", "pip\n"):
        (site / name).parent.mkdir()
        (site / name).write_text(text)
    before = files_in(site)
    assert install() == 0
    assert "which is kept" in capsys.readouterr().out
    assert files_in(site) == before
