"""jfsl data, against a server on loopback."""

import dataclasses
import gzip
import hashlib
import http.server
import io
import shutil
import socket
import tarfile
import threading
import uuid
import zipfile

import numpy as np
import pytest
from conftest import finish, make_folder, start_python, tarred

from jfsl import cli
from jfsl.data.benchmarks import downloads, splits
from jfsl.data.benchmarks.catalogue import DATASETS, Download
from jfsl.data.sources import open_dataset
from jfsl.storage.files import write_bytes
from jfsl.storage.paths import as_path, cache_dir, listed


@pytest.fixture
def served():
    """File names and their contents. A pair of a status and a length lies about the reply."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            content = files.get(self.path[1:], (b"Not found", 404, 9))
            body, status, length = (
                content if isinstance(content, tuple) else (content, 200, len(content))
            )
            if (
                (asked := self.headers["Range"])
                and status == 200
                and files.get("ranges") is not None
            ):
                files["ranges"].append(start := int(asked[6:-1]))
                body, status, length = body[start:], 206, length - start
            self.send_response(status)
            self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        files["url"] = f"http://127.0.0.1:{server.server_port}"
        yield files
        server.shutdown()


@pytest.fixture
def data(served, tmp_path, capsys):
    def run(*arguments, status=0, folder=tmp_path / "data"):
        capsys.readouterr()
        actual = cli.main(["data", *arguments, f"--data_dir={folder}", f"--mirror={served['url']}"])
        output, errors = capsys.readouterr()
        assert actual == status, errors
        return errors if status else output

    return run


@pytest.fixture
def offer(served, monkeypatch):
    """Makes `texture` a dataset of one archive, with no split."""
    monkeypatch.delitem(splits.FILES, "texture")

    def offer(name, content, checksum=None):
        files = (Download(f"{served['url']}/{name}", checksum),)
        monkeypatch.setitem(
            DATASETS, "texture", dataclasses.replace(DATASETS["texture"], downloads=files)
        )
        served[name] = content

    return offer


@pytest.fixture
def archive(photos):
    files = {f"dtd/images/{f.parent.name}/{f.name}": f.read_bytes() for f in photos.glob("*/*")}
    return gzip.compress(tarred(files))


def zipped(name, content):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_download_is_verified_listed_and_not_repeated(
    data, offer, archive, served, tmp_path, in_bucket
):
    folder = f"memory://{uuid.uuid4().hex}" if in_bucket else tmp_path / "data"
    offer("dtd.tgz", archive, f"sha256:{hashlib.sha256(archive).hexdigest()}")
    assert "present" not in data(folder=folder)
    assert "4 classes, 24 images" in data("texture", folder=folder)
    assert data(folder=folder).count("present") == 1
    del served["dtd.tgz"]
    assert "24 images" in data("texture", folder=folder)
    assert listed(as_path(folder)) == ["texture"]


@pytest.mark.parametrize("checked", [False, True])
def test_a_bad_reply_is_never_kept(data, offer, archive, tmp_path, checked):
    checksum = f"md5:{hashlib.md5(archive).hexdigest()}" if checked else None
    for reply in (
        (archive[:500], 200, len(archive)),
        archive[:-6],
        b"<html>Please sign in</html>",
        (b"Busy", 503, 4),
    ):
        offer("dtd.tgz", reply, checksum)
        assert "dtd.tgz" in data("texture", status=1)
        assert {file.suffix for file in (tmp_path / "data").rglob("*.tgz*")} <= {".part"}
    offer("dtd.tgz", archive, checksum)
    write_bytes(tmp_path / "data/texture/.DS_Store", b"")
    assert "24 images" in data("texture")


def test_an_interrupted_download_resumes(data, offer, served, photos):
    noise = {"dtd/noise.bin": np.random.default_rng(0).bytes(300_000)}
    files = {f"dtd/images/{f.parent.name}/{f.name}": f.read_bytes() for f in photos.glob("*/*")}
    archive, served["ranges"] = gzip.compress(tarred(noise | files)), []
    offer("dtd.tgz", (archive[:200_000], 200, len(archive)))
    data("texture", status=1)
    offer("dtd.tgz", archive, f"sha256:{hashlib.sha256(archive).hexdigest()}")
    assert "24 images" in data("texture") and served["ranges"][0] > 100_000


def test_a_dataset_that_must_come_by_hand_does_not_stop_the_others(data, offer, archive, tmp_path):
    offer("dtd.tgz", archive)
    message = data("fungi", "texture", status=1)
    assert f"unpack both into {tmp_path}/data/fungi" in message
    assert (tmp_path / "data/texture/dtd").is_dir()


def test_downloads_are_kept_apart_from_the_cache(offer, archive, monkeypatch, tmp_path):
    monkeypatch.setenv("JFSL_DATA", str(tmp_path / "kept"))
    offer("dtd.tgz", archive)
    assert cli.main(["data", "texture"]) == 0
    shutil.rmtree(cache_dir())
    assert len(open_dataset("texture").classes) == 4


def test_archives_that_escape_or_swell_are_refused(data, offer, tmp_path, monkeypatch):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as linked:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        linked.addfile(link)
    monkeypatch.setattr(downloads, "MAX_UNPACKED_BYTES", 10**5)
    for name, content, cause in (
        ("a.tgz", gzip.compress(tarred({"../../../../out": b"x"})), "outside"),
        ("b.zip", zipped("../../../../out", b"x"), "outside"),
        ("c.tgz", stream.getvalue(), "absolute path"),
        ("d.zip", zipped("zeros", bytes(10**6)), "past the limit"),
    ):
        offer(name, content)
        assert cause in data("texture", status=1)
    assert not list(tmp_path.rglob("out"))


def test_what_cannot_be_downloaded_says_what_to_fetch(data, tmp_path):
    assert f"ILSVRC2012_img_train.tar in {tmp_path}/data/ilsvrc" in data("ilsvrc", status=1)
    assert "Did you mean 'omniglot'" in data("omniglott", status=1)


@pytest.mark.slow
def test_real_omniglot_gets_its_published_split(data, served, reference, tmp_path):
    with tarfile.open(reference / "data/omniglot.tar.gz") as archive:
        archive.extractall(tmp_path / "data", filter="data")
    name = "omniglot_dataset_spec.json"
    served[name] = b"{}"
    assert "does not match" in data("omniglot", status=1)
    served[name] = next(reference.rglob(name)).read_bytes()
    assert "964 classes, 19,280 images" in data("omniglot")
    assert len(open_dataset("omniglot:valid", str(tmp_path / "data")).classes) == 81
    assert "lacks Angelic-character01" in data("omniglot:test", status=1)


@pytest.mark.slow
def test_an_offline_sweep_lists_all_that_is_missing_or_makes_no_request(
    data, tmp_path, monkeypatch
):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    with socket.create_server(("127.0.0.1", 0)) as closed:
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
    offline["HF_HUB_CACHE"] = str(tmp_path / "hub")
    paper = ["--config=library_40way:paper", f"--config.data_dir={tmp_path / 'data'}"]
    output = finish(start_python("-m", "jfsl.main", *paper, **offline), status=1)
    assert (output.count("is not in"), output.count("Cannot download")) == (8, 9)

    (tmp_path / "weights").mkdir()
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "weights/resnet18.pth")
    make_folder(tmp_path / "data/mnist", count=2)
    fields = {"datasets": "mnist", "extractors": "resnet18", "methods": "ncc", "episodes.ways": 2}
    paper += [
        f"--config.{k}={v}"
        for k, v in (fields | {"episodes.shots": 1, "episodes.queries": 1}).items()
    ]
    with monkeypatch.context() as patch:
        patch.setenv("JFSL_WEIGHTS", str(tmp_path / "weights"))
        data(*paper)
    shutil.rmtree(tmp_path / "weights")
    unplugged = "import socket, sys; socket.socket.connect = lambda *a: sys.exit('it connected'); "
    script = f"{unplugged}from jfsl import main; sys.exit(main.main())"
    assert "embedded 8 " in finish(start_python("-c", script, *paper, cwd=tmp_path, **offline))
