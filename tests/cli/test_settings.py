import json

import pytest

from weightlib import ConfigError
from weightlib.cli.arguments import parse
from weightlib.tools.settings import read_settings

SETTINGS = {"tp_size": 2, "max_abs": 1e5, "log": {"level": "info", "file": "é.log"}}
YAML = "# mesh\ntp_size: 2\nmax_abs: 1e5\nlog:\n  level: info\n  file: é.log\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "settings.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", [YAML, YAML.replace("\n", "\r\n"), json.dumps(SETTINGS, indent="\t")])
def test_files_as_editors_save_them(path, text, encoding):
    path.write_bytes(text.encode(encoding))
    assert read_settings(path) == SETTINGS


def test_flags_beat_the_commands_section_which_beats_the_file(path):
    path.write_text(YAML + "pp-size: 2\ndtype: bf16\nload: {pp_size: 4, dtype: fp16, log: {level: debug}}\n")
    found = parse(["load", "x", "--dtype", "fp32", "--config", str(path), "--set", "expert_placement.3=[[0], [1]]"])
    assert found.options == {"tp_size": 2, "pp_size": 4, "dtype": "fp32", "expert_placement": {"3": [[0], [1]]}}
    assert found.settings.log.model_dump() == {"level": "debug", "file": "é.log"}
    other = parse(["verify", "x", "--config", str(path), "--log-file", "v.log"]).settings
    assert (other.max_abs, other.zero_tails, other.log.level, other.log.file) == (1e5, True, "info", "v.log")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tp_szie: 2", "unknown key 'tp_szie' .did you mean 'tp_size'"),
        ("shard: {overwrit: true}", "under shard.*did you mean 'overwrite'"),
        ("log: {levle: info}", "did you mean 'log.level'"),
        ("lora: {./adapter: }", "the weight of ./adapter"),
        ("\n", "is empty"),
        ("shard: yes", "shard must hold"),
        ("tp_size: 2\ntp_size: 4", "given twice"),
        ('{"tp_size": 2, "tp_size": 4}', "given twice"),
        ("tp_size: 2\ntp-size: 4", "twice"),
        ("- tp_size", "must hold names"),
        ("tp_size: [2", "line 1"),
        ("tp_size: !!python/name:os.getcwd", "not valid YAML"),
        ("lora: &a [*a]", "not valid YAML"),
        ("lora: " + "[" * 5000, "too deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "values"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(ConfigError, match=message):
        parse(["load", "x", "--config", str(path)])


@pytest.mark.parametrize(
    "text",
    ["\n  - a: 0.5\n  - b", "[a:0.5, b]", "{a: 0.5, b: 1}", "[[a, 0.5], b]", "[{a: '0.5', b: 1}]"],
)
def test_ways_to_list_adapters(path, text):
    path.write_text(f"lora: {text}")
    assert parse(["load", "x", "--config", str(path)]).options == {"lora": [("a", 0.5), ("b", 1.0)]}
