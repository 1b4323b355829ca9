"""The limits on YAML and JSON configs, just inside and just outside."""

import json

import pytest
import yaml
from omegaconf import Container, OmegaConf

from isotron.configs import files
from isotron.configs.files import MAX_DEPTH, bounded_omegaconf, parse_yaml, read_json_value, read_yaml
from isotron.errors import IsotronError


def test_ordinary_aliases_and_merges_are_read_as_pyyaml_reads_them():
    labels = [f"label {number}" for number in range(3000)]
    text = yaml.safe_dump(dict.fromkeys("abcde", labels)) + "base: &base {x: 1, y: [2]}\nmore: {<<: *base, x: 3}\n"
    assert "*id001" in text
    assert parse_yaml(text.encode(), "a.yaml") == yaml.safe_load(text)


@pytest.mark.parametrize("read", [read_yaml, read_json_value])
def test_nesting_is_read_up_to_its_limit(tmp_path, read):
    path = tmp_path / "nested"
    path.write_text("[" * MAX_DEPTH + "1" + "]" * MAX_DEPTH)
    assert read(path) == json.loads(path.read_text())
    for depth in (MAX_DEPTH + 1, 100_000):
        path.write_text("[" * depth + "1" + "]" * depth)
        with pytest.raises(IsotronError, match="nested is nested more deeply than the limit of 32"):
            read(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40)), "limit of 32 levels"),
        ("a: &a [*a]", r"alias \*a inside the value that it names"),
        (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 4000}]", "aliases in a.yaml expand past the limit of 64 MiB"),
        ("a: " + "1:" * 1000 + "1", "limit of 1,000 characters"),
    ],
    ids=["depth through aliases", "a cycle", "one long text", "base 60"],
)
def test_yaml_that_is_short_but_costly_is_refused(text, message):
    with pytest.raises(IsotronError, match=message):
        parse_yaml(text.encode(), "a.yaml")


def test_yaml_with_too_many_values_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_YAML_VALUES", 4)
    assert parse_yaml(b"[1, 2, 3]", "a.yaml") == [1, 2, 3]
    with pytest.raises(IsotronError, match="more than the limit of 4 keys and values"):
        parse_yaml(b"[1, 2, 3, 4]", "a.yaml")


def test_the_allowance_for_interpolations_grows_with_the_config(monkeypatch):
    monkeypatch.setattr(files, "SPARE_VALUES", 20)
    config = OmegaConf.create({"root": "/data", "shards": "${root}/shards", "blend": ["${shards}/a"] * 100})
    with bounded_omegaconf():
        assert OmegaConf.to_container(config, resolve=True)["blend"] == ["/data/shards/a"] * 100
        assert all(config.shards == "/data/shards" for _ in range(30))  # Each request has its own allowance.


def test_only_a_tokenizers_settings_are_taken_for_counts(tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"num_layers": 32001}')
    files.check_tokenizer_settings(str(tmp_path))
    (tmp_path / "added_tokens.json").rename(tmp_path / "config.json")
    with pytest.raises(IsotronError, match="32,001, but the limit is 1,024"):
        files.check_tokenizer_settings(str(tmp_path))


def test_omegaconf_is_left_as_it_was():
    before = dict(vars(Container))
    with pytest.raises(IsotronError, match="32 levels"), bounded_omegaconf(), bounded_omegaconf():
        OmegaConf.create("[" * 40 + "]" * 40)
    assert dict(vars(Container)) == before
    assert OmegaConf.create("[" * 40 + "]" * 40)
