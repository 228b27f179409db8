"""A source at a URL reads as the same source on a disk."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from oneflow_face.data.datasets.fetch import local_source
from oneflow_face.data.datasets.open import open_images
from oneflow_face.demo.faces import draw_face
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.system.local_copy import local_file, with_origins
from tests.system.flaky import url_of


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    for person in range(3):
        (folder := root / "photos" / f"person{person}").mkdir(parents=True)
        for shot in range(2):
            (folder / f"{shot}.jpg").write_bytes(draw_face(person, shot, 112))
    names = sorted(path.relative_to(root).as_posix() for path in root.glob("photos/*/*"))
    (root / "list.txt").write_text("".join(f"{name} {k // 2}\n" for k, name in enumerate(names)))
    convert([root / "photos"], root / "parts", num_parts=2)
    convert([root / "photos"], root / "rec", to="rec")
    for person in range(3):
        shutil.make_archive(
            root / "zips" / f"faces-0{person}", "zip", root / "photos", f"person{person}"
        )
    return root


def content(source):
    images = open_images(source)
    return [(images.image(row), int(images.labels[row])) for row in range(len(images))], dict(
        images.names
    )


@pytest.mark.parametrize(
    "name",
    [
        *("photos", "list.txt", "parts", "parts/train", "rec", "rec/train.rec"),
        *("zips", "zips/faces-01.zip", "zips/faces-{00..01}.zip", "zips/faces-*.zip"),
    ],
)
def test_every_kind_of_source_is_the_same_from_a_url(flaky, store, name):
    assert content(url_of(store / name)) == content(store / name)


def test_a_pattern_fetches_only_its_own_files(flaky, store):
    folder = local_source(url_of(store / "zips" / "faces-{00,02}.zip")).parent
    assert sorted(path.name for path in folder.iterdir()) == ["faces-00.zip", "faces-02.zip"]


@pytest.mark.parametrize("name", ["nothing", "zips/other-*.zip", "zips/train", "list.csv"])
def test_a_name_with_nothing_behind_it_is_refused(flaky, store, name):
    with pytest.raises(UserError, match=r"there is nothing at flaky://"):
        open_images(url_of(store / name))


def test_a_part_that_was_damaged_on_its_way_up_is_refused(flaky, store, tmp_path):
    part = shutil.copytree(store / "parts", tmp_path / "parts") / "train" / "part-00001"
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 1
    part.write_bytes(data)
    with pytest.raises(UserError, match="part-00001 is not the file that `convert` wrote"):
        open_images(url_of(tmp_path / "parts"))


def test_a_message_names_the_url_and_not_its_copy(flaky, tmp_path):
    (tmp_path / "my list.txt").write_text("a")
    copy = local_file(url := f"file://{tmp_path}/my list.txt")
    assert with_origins(f"{copy} is empty, as is /other.") == f"{url} is empty, as is /other."


def test_a_conversion_records_the_url_and_not_its_copy(flaky, store, tmp_path):
    url = url_of(store / "photos")
    assert convert([url], tmp_path / "out")["sources"] == [url]
    assert f"person0,{url},2" in (tmp_path / "out" / "classes.csv").read_text()


def hub_for(folder):
    """A server that answers as the Hugging Face Hub does for the dataset owner/faces."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}

    def listed(name):
        data = files[name]
        lfs = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 1}
        return {"type": "file", "path": name, "size": len(data), "oid": lfs["oid"][:40], "lfs": lfs}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            if "/resolve/" in path:
                body = files[path.rpartition("/")[2]]
                body = body[:-1] + b"x" if server.spoils else body
            elif "/tree/" in path:
                body = json.dumps(list(map(listed, files))).encode()
            elif "/commits/" in path:  # Older clients ask for these.
                commit = {"id": "0" * 40, "authors": [], "title": "", "message": ""}
                body = json.dumps([commit | {"date": "2020-01-01T00:00:00.000Z"}]).encode()
            else:
                body = json.dumps({"id": "owner/faces", "sha": "0" * 40}).encode()
            self.reply(body)

        def do_POST(self):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.reply(json.dumps([listed(name) for name in asked if name in files]).encode())

        def reply(self, body):
            self.send_response(200 if "/owner/faces" in self.path else 404)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def test_a_dataset_on_the_hub_is_fetched_and_checked_by_its_makers_client(
    store, program, monkeypatch
):
    pytest.importorskip("huggingface_hub")
    with hub_for(store / "zips") as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        hub.spoils = True
        refused = program("inspect", "hf://datasets/owner/faces", status=2)
        assert "another checksum than the store's" in refused.stderr
        hub.spoils = False
        facts = json.loads(program("inspect", "hf://datasets/owner/faces", "--json").stdout)
        hub.shutdown()
    assert (facts["images"], facts["classes"]) == (6, 3)
