"""YAML in config files, `--set` values and studies."""

from pathlib import Path

import pytest

from distill import Config, make_config
from distill.settings import Section, dump_yaml, parse_assignment, read_yaml, validate_section
from distill.yaml_parser import MAX_DEPTH, MAX_VALUES, is_text_key, parse_yaml
from shards.errors import UserError
from sweeps.study import read_study

NAMES_THAT_RESEMBLE_OTHER_TYPES = ["01", "1.10", "1e3", "0x1F", "2024_01", "2024-01-05", "12", "true", ".inf", "+5"]


def write_yaml(text):
    path = Path("settings.yaml")
    path.write_text(text)
    return path


@pytest.mark.parametrize("name", NAMES_THAT_RESEMBLE_OTHER_TYPES)
def test_text_keys_keep_their_spelling(name):
    path = write_yaml(f"data:\n  source: {name}\n  Category: {name}\nwandb.project: {name}\n")
    config = make_config(file=path)
    assert (Path(config.data.source).name, config.data.category, config.wandb.project) == (name, name, name)
    assert make_config(parse_assignment(f"data.category={name}")).data.category == name
    assert make_config(file=write_yaml(dump_yaml(config.model_dump(mode="json")))) == config


def test_every_string_key_of_the_config_is_a_text_key():
    string_keys = [
        f"{section_name}.{name}"
        for section_name, section in Config()
        if isinstance(section, Section)
        for name, field in type(section).model_fields.items()
        if field.annotation in (str, str | None)
    ]
    assert "data.category" in string_keys
    assert [key for key in string_keys if not is_text_key(key)] == []


def test_string_option_of_a_plugin_is_never_changed():
    class Options(Section):
        version: str

    assert validate_section(Options, parse_yaml("version: 01", "file")).version == "01"
    with pytest.raises(UserError, match="version: expected text; put the value in quotes"):
        validate_section(Options, parse_yaml("version: 1.10", "file"))


@pytest.mark.parametrize("directive", ["", "%YAML 1.1\n---\n"])
def test_numbers_are_decimal(directive):
    config = make_config(file=write_yaml(f"{directive}seed: 010\noptim.lr: 1.0e-4\ntrain.steps: 1_000\n"))
    assert (config.seed, config.optim.lr, config.train.steps) == (10, 1e-4, 1000)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("data.source=line #2/{000..003}.tar", {"data.source": "line #2/{000..003}.tar"}),
        ("data.category='a: b'", {"data.category": "a: b"}),
        ("data.category=null", {"data.category": None}),
        ("data={category: 1.10, split_seed: 1}", {"data.category": "1.10", "data.split_seed": 1}),
        ("optim.lr=1e-4", {"optim.lr": 0.0001}),
    ],
)
def test_assignment_is_parsed_by_the_type_of_its_key(assignment, expected):
    assert parse_assignment(assignment) == expected


def test_study_keeps_names_as_text_and_numbers_as_numbers():
    path = write_yaml(
        "datasets: [1.10, {source: 01, category: 2.50}]\n"
        "space: {data.category: {grid: [1.1, 1.10]}, optim.lr: [1e-4, 0.10]}\n"
    )
    study = read_study(path)
    assert study.datasets == [{"data.source": "1.10"}, {"data.source": "01", "data.category": "2.50"}]
    assert (study.space["data.category"].grid, study.space["optim.lr"].grid) == (["1.1", "1.10"], [0.0001, 0.1])


def test_alias_takes_the_type_of_each_key_that_uses_it():
    content = parse_yaml("a: &a {category: 1.10}\ndata: {<<: *a}", "file")
    assert content == {"a": {"category": 1.1}, "data": {"category": "1.10"}}


def build_alias_tree(leaf, depth):
    """Return a short YAML list that expands to more than 10**depth copies of `leaf`."""
    levels = [f"&a0 {leaf}"]
    levels += [f"&a{level + 1} [{', '.join([f'*a{level}'] * 10)}]" for level in range(depth)]
    return f"[{', '.join(levels)}]"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * 2000 + "]" * 2000, f"nested more than {MAX_DEPTH} levels"),
        ("&loop [*loop]", f"nested more than {MAX_DEPTH} levels"),
        (build_alias_tree("1", 9), f"more than {MAX_VALUES:,} values"),
        (build_alias_tree("x" * 5000, 3), "more than 1,048,576 characters"),
        ("x" * 2**20, "limit of 1 MiB"),
        ("!!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
        ("!!bool maybe", "not valid YAML"),
        ("9" * 5000, "not valid YAML"),
        ("1\noptim.lr: 2", "line 2: not valid YAML"),
    ],
    ids=["depth", "cycle", "values", "characters", "bytes", "object", "tag", "digits", "duplicate"],
)
def test_oversized_or_invalid_yaml_is_refused_briefly(value, message):
    with pytest.raises(UserError, match=f"settings.yaml.*{message}") as error:
        read_yaml(write_yaml(f"optim.lr: {value}\n"))
    assert len(str(error.value)) < 300


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n\tlr: 1\n", "Line 2 is indented with a tab"),
        ("arch:\N{NO-BREAK SPACE}rd\nseed: 1\n", "Line 1 has a no-break space"),
        ("```yaml\nseed: 1\n```\n", "Line 1 is a Markdown code fence"),
        ("\n", "is empty"),
    ],
)
def test_pasted_or_empty_file_is_refused_with_the_cause(text, message):
    with pytest.raises(UserError, match=f"settings.yaml.*{message}"):
        read_yaml(write_yaml(text))


def test_long_invalid_value_is_shortened_in_the_error():
    with pytest.raises(UserError, match="optim.lr: Input should be a valid number") as error:
        make_config({"optim.lr": list(range(5000))})
    assert len(str(error.value)) < 300
