import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pydantic
import pytest
import torch

import distmono as dm
from distmono import files
from distmono.core.errors import InputError, StorageBusy
from distmono.files import storage, throttling

EMPTY_MODEL = dm.Model(None, dm.Darcy(dm.Grid((5, 5))))


def test_names_join_before_a_query():
    assert files.join("s3://b/k?region=r", "a b", "c") == "s3://b/k/a%20b/c?region=r"


def test_a_file_uri_is_the_local_path(tmp_path):
    files.write_json(files.join(tmp_path.as_uri(), "a b", "c.json"), [1])
    files.copy(f"{tmp_path}/a b", f"{tmp_path}/d")
    assert files.read_json(f"{tmp_path}/d/c.json") == [1]


def test_messages_name_the_file_but_no_password(tmp_path):
    with pytest.raises(InputError, match=r"gone\.json: it does not exist"):
        files.read_json(f"{tmp_path}/gone.json")
    with pytest.raises(InputError, match="nowhere://bucket") as caught:
        files.read_bytes("nowhere://user:secret@bucket/a")
    assert "secret" not in str(caught.value)


def test_a_folder_is_published_whole_or_not_at_all(tmp_path):
    folder = f"{tmp_path}/model"

    def publish(value, *names, fail=False):
        with files.publish(folder, replaces=["a.json", "b.json"]) as staging:
            for name in names:
                files.write_json(files.join(staging, name), value)
            if fail:
                raise KeyboardInterrupt

    publish(1, "a.json", "b.json")
    with pytest.raises(KeyboardInterrupt):
        publish(2, "a.json", fail=True)
    with pytest.raises(InputError, match=r"holds a\.json"), files.publish(folder) as staging:
        files.write_json(files.join(staging, "a.json"), 3)
    assert files.read_json(f"{folder}/a.json") == 1
    publish(4, "a.json")
    assert (os.listdir(tmp_path), os.listdir(folder)) == (["model"], ["a.json"])
    assert files.read_json(f"{folder}/a.json") == 4


def tree_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_a_folder_that_was_stopped_while_it_changed_in_place_can_be_published(
    tmp_path, monkeypatch
):
    (tmp_path / ".env").write_text("mine")

    def publish(*names):
        with files.publish(str(tmp_path)) as staging:
            for name in names:
                files.write_bytes(files.join(staging, name), b"new")

    def stop_at_the_manifest(source, target):
        if target.endswith(".json"):
            raise KeyboardInterrupt
        os.rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(storage.shutil, "move", stop_at_the_manifest)
        with pytest.raises(KeyboardInterrupt):
            publish("leaves/0", "manifest.json")
    assert (tmp_path / "leaves/0").exists()
    publish("leaves/1", "manifest.json")
    assert tree_of(tmp_path) == {".env": b"mine", "leaves/1": b"new", "manifest.json": b"new"}


@pytest.mark.parametrize("held_a_model", [False, True])
@pytest.mark.parametrize("name", [".git/HEAD", ".env", "leaves/.notes", "coarse/mesh.msh", "a.txt"])
def test_saving_a_model_loses_no_other_file(name, held_a_model, tmp_path):
    old = Path(__file__).parents[1] / "fixtures/version-3/model"
    if held_a_model:
        files.copy(str(old), str(tmp_path))
    files.write_bytes(str(tmp_path / name), b"mine")
    before = tree_of(tmp_path)
    if name in ("coarse/mesh.msh", "a.txt"):
        with pytest.raises(InputError, match=f"holds {name}"):
            EMPTY_MODEL.save(tmp_path, overwrite=True)
        assert tree_of(tmp_path) == before
    else:
        EMPTY_MODEL.save(tmp_path, overwrite=held_a_model)
        assert tree_of(tmp_path).keys() == {name, "manifest.json"}
        assert dm.load(tmp_path).problem == EMPTY_MODEL.problem


def test_another_programs_manifest_is_not_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my extension"}')
    with pytest.raises(InputError, match="left as it is"):
        EMPTY_MODEL.save(tmp_path, overwrite=True)
    assert tree_of(tmp_path) == {"manifest.json": b'{"name": "my extension"}'}


@pytest.fixture
def busy_store(monkeypatch):
    """An S3 server on loopback with one object, which answers the methods `refused` with SlowDown.

    A pause of the client's takes no time, and ends the refusals if the store `relents`.
    """
    from pyarrow import fs

    store = SimpleNamespace(refused=set(), relents=True, pauses=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            refuses = self.command in store.refused
            body = b"<Error><Code>SlowDown</Code></Error>" if refuses else b"[1, 2]"
            self.send_response_only(503 if refuses else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    def pause(seconds):
        store.pauses += 1
        if store.relents:
            store.refused = set()

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(throttling, "time", SimpleNamespace(sleep=pause))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        client = fs.S3FileSystem(
            anonymous=True,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{server.server_port}",
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        monkeypatch.setattr(storage, "_file_system", lambda *_: (client, "bucket"))
        yield store
        server.shutdown()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_throttled_store_is_asked_again_and_is_not_called_bad_input(busy_store, method):
    busy_store.refused = {method}
    assert files.read_json("s3://bucket/a.json") == [1, 2]
    assert busy_store.pauses == 1

    busy_store.refused, busy_store.relents = {method}, False
    for read, name in [(files.read_json, "a.json"), (files.read_arrays, "a.npy")]:
        with pytest.raises(StorageBusy, match=rf"s3://bucket/{name} is too busy"):
            read(f"s3://bucket/{name}")


def test_views_of_one_tensor_are_saved_as_they_read(tmp_path):
    z = torch.arange(6.0).reshape(2, 3) * 1j
    tensors = {"z": z, "transposed": z.T, "conjugate": z.conj()}
    files.write_tensors(f"{tmp_path}/w", tensors)
    torch.testing.assert_close(files.read_tensors(f"{tmp_path}/w"), tensors)


class Inner(pydantic.BaseModel):
    epochs: int = 1
    options: dict = {}


class Config(pydantic.BaseModel):
    inner: Inner | None = None
    more: list[Inner] = []


def test_yaml_as_people_save_it(tmp_path):
    (tmp_path / "c.yaml").write_bytes(b"\xef\xbb\xbfinner:\r\n  options: {rtol: 1e-8}\r\n")
    assert files.read_settings(f"{tmp_path}/c.yaml", Config).inner.options == {"rtol": 1e-8}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_yaml_means_what_was_typed(tmp_path, encoding):
    text = "# Größe\ninner:\n  options: {seed: 010, rows: 1:30, n: 1_000, unit: µm}\n"
    (tmp_path / "c.yaml").write_text(text, encoding)
    options = files.read_settings(f"{tmp_path}/c.yaml", Config).inner.options
    assert options == {"seed": 10, "rows": "1:30", "n": 1000, "unit": "µm"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("inner: {epohcs: 2}", r"inner\.epohcs \(did you mean epochs\?\)"),
        ("more: [{}, {zzz: 2}]", r"more\.1\.zzz \(the keys are epochs, options\)"),
        ("inner: {epochs: many}", r"inner\.epochs: .*integer"),
        ("inner: {epochs: yes}", r"inner\.epochs must be a number"),
        ("more: []\nmore: []", "line 2: more is repeated"),
        ("inner: !!python/name:os.getcwd", "line 1"),
        ("- 1", "key: value"),
        ("more: []\n---\n", "line 2: expected a single document"),
    ],
)
def test_a_bad_configuration_names_its_fault(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"c\.yaml.*{message}"):
        files.read_settings(f"{tmp_path}/c.yaml", Config)
