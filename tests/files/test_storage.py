import os

import pydantic
import pytest
import torch

from distmono import files
from distmono.core.errors import InputError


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
        with files.publish(folder) as staging:
            for name in names:
                files.write_json(files.join(staging, name), value)
            if fail:
                raise KeyboardInterrupt

    publish(1, "a.json", "b.json")
    with pytest.raises(KeyboardInterrupt):
        publish(2, "a.json", fail=True)
    with pytest.raises(InputError, match="holds other files"):
        publish(3, "unrelated.json")
    assert files.read_json(f"{folder}/a.json") == 1
    publish(4, "a.json")
    assert (os.listdir(tmp_path), os.listdir(folder)) == (["model"], ["a.json"])
    assert files.read_json(f"{folder}/a.json") == 4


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
