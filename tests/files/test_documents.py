import pydantic
import pytest

from distmono import InputError, files


class Anything(pydantic.BaseModel):
    options: dict


def read(folder, text):
    (folder / "job.yaml").write_text(f"options:{text}")
    return files.read_settings(str(folder / "job.yaml"), Anything).options


def chain(first, link, length):
    """Anchors a0, a1, ..., each of which is `link` with an alias of the last in place of @."""
    links = [f"\n  a{i + 1}: &a{i + 1} {link.replace('@', f'*a{i}')}" for i in range(length)]
    return f"\n  a0: &a0 {first}" + "".join(links)


HARMFUL = {
    "lists of lists": (chain("[1]", "[@, @, @, @]", 40), "repeated by aliases"),
    "merges of merges": (chain("{k: 1}", "{<<: [@, @, @, @]}", 40), "repeated by aliases"),
    "a long word": (chain("x" * 20_000, "[@, @, @, @]", 4), "repeated by aliases"),
    "depth by aliases": (chain("[1]", "[@]", 200), "levels of nesting; the limit is 100"),
    "a list in itself": (" {a: &a [1, *a]}", r"line 1: the alias \*a lies inside"),
    "a mapping in itself": (" &a {b: {<<: *a}}", r"line 1: the alias \*a lies inside"),
    "brackets": (" " + "[" * 100_000, "levels of nesting; the limit is 100"),
    "dashes": ("\n" + "- " * 100_000, "levels of nesting; the limit is 100"),
}


@pytest.mark.parametrize(("text", "message"), HARMFUL.values(), ids=HARMFUL)
def test_yaml_that_would_not_end_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"job\.yaml.*{message}"):
        read(tmp_path, text)


def test_ordinary_aliases_and_merges_are_read(tmp_path):
    found = read(tmp_path, " {a: &a {k: [1, 2], n: 1}, b: &b {<<: *a, n: 2}, c: [*a, {<<: *b}]}")
    assert found["c"] == [{"k": [1, 2], "n": 1}, {"k": [1, 2], "n": 2}]


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_json_may_be_nested_up_to_the_limit(tmp_path, opening, closing):
    def nested(depth):
        (tmp_path / "a.json").write_text(opening * depth + '"[[["' + closing * depth)
        return files.read_json(str(tmp_path / "a.json"))

    assert "[[[" in str(nested(100))
    for depth in (101, 100_000):
        with pytest.raises(InputError, match=r"a\.json has .* levels of nesting"):
            nested(depth)
