"""`load_yaml` reads config files as PyYAML does, refuses repeated keys, and can read scalars as JSON does."""

import json

import pytest
import yaml

from skyrl_gym.yaml_files import load_yaml

either_mode = pytest.mark.parametrize("as_json", [False, True])


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, encoding="utf-8", **options):
        (path := tmp_path / "config.yaml").write_text(text, encoding)
        return load_yaml(path.read_bytes(), **options)

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_in_pyyaml(load, encoding):
    text = "name: café\r\nscalars: [1e-5, no, 010]\r\ninner: {name: 2026-01-02}\r\n"
    assert load(text, encoding) == yaml.safe_load(text)


def test_as_json_reads_scalars_as_json_does(load):
    text = '[1e-5, -2.5E+3, 1.0, 0, -7, true, false, null, "1"]'
    assert repr(load(text, as_json=True)) == repr(json.loads(text))


def test_as_json_leaves_what_only_yaml_converts_as_text(load):
    words = ["no", "on", "010", "1:30", "2026-01-02", "1e5x"]
    assert load("".join(f"- {word}\n" for word in words), as_json=True) == words


@either_mode
def test_a_repeated_key_is_refused_with_its_line(load, as_json):
    with pytest.raises(yaml.YAMLError, match=r"(?s)the key 'lr' is given twice.*line 4"):
        load("trainer:\n  lr: 1\n  steps: 2\n  'lr': 3\n", as_json=as_json)


@either_mode
def test_a_key_may_override_a_merged_one(load, as_json):
    text = "base: &base {lr: 1, steps: 2}\nrun: {<<: *base, lr: 3}\n"
    assert load(text, as_json=as_json)["run"] == {"lr": 3, "steps": 2}


@either_mode
def test_a_nested_mapping_with_an_override_may_be_merged_again(load, as_json):
    text = "presets:\n  base: &base {lr: 1}\n  fast: &fast {<<: *base, lr: 2}\nrun: {<<: *fast}\n"
    assert load(text, as_json=as_json) == yaml.safe_load(text)


@either_mode
def test_a_repeated_key_is_refused_in_a_mapping_that_is_only_merged(load, as_json):
    with pytest.raises(yaml.YAMLError, match="the key 'lr' is given twice"):
        load("run: {<<: {lr: 1, lr: 2}}", as_json=as_json)


@either_mode
def test_python_tags_are_refused(load, as_json):
    with pytest.raises(yaml.YAMLError, match="python/name"):
        load("function: !!python/name:builtins.len", as_json=as_json)
