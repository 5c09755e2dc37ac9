"""The docs of all four packages: no block goes untested without a reason, and what they name exists."""

import re
import tomllib

import doc_blocks
import pytest
from doc_blocks import BLOCKS_NOT_RUN, COMMANDS_NOT_RUN, PAGES, PROGRAMS, ROOT

from skyrl_train.config.effects import readers

PACKAGES = sorted(path.parent for path in ROOT.glob("*/pyproject.toml"))
SOURCES = {"skyrl_gym": "skyrl-gym", "skyrl_train": "skyrl-train", "skyrl_agent": "skyrl-agent", "tx": "skyrl-tx"}


def test_every_block_is_run_or_has_a_reason():
    tests = "".join(path.read_text() for package in PACKAGES for path in package.glob("tests/**/test_*.py"))
    named = set(re.findall(r'\bcode\(\s*"([^"]+)", "(\w+)"', tests))
    others = [block for block in doc_blocks.blocks() if block.language != "bash"]
    loose = {block.place for block in others if (block.place, block.language) not in named}
    assert loose <= BLOCKS_NOT_RUN.keys(), "run it in a test, or give the reason in scripts/doc_blocks.py"
    assert sorted(block.place for block in others if block.place in BLOCKS_NOT_RUN) == sorted(BLOCKS_NOT_RUN)


def test_every_command_is_run_or_has_a_reason():
    lines = [command.line for command in doc_blocks.commands()]
    loose = [command.line for command in doc_blocks.commands() if command.runs and command.program not in PROGRAMS]
    assert [line for line in loose if not line.startswith("python -m skyrl_train.entrypoints.main_base ")] == []
    assert [pattern for pattern in COMMANDS_NOT_RUN if not any(re.search(pattern, line) for line in lines)] == []


def test_the_files_that_the_docs_name_exist():
    starts = [ROOT, *PACKAGES, *(ROOT / folder / module for module, folder in SOURCES.items())]
    named = {
        name
        for page in PAGES
        for name in re.findall(r"(?<![\w/.$-])((?:[\w-]+/)+[\w.-]+\.(?:py|sh|toml|yaml))\b", page.read_text())
        if not name.startswith(("RUN/", "outputs/"))
    }
    assert len(named) > 30 and [name for name in named if not any((start / name).exists() for start in starts)] == []


def test_the_benchmarks_have_the_flags_that_the_docs_give_them():
    given = [
        (script[0], flag)
        for command in doc_blocks.commands()
        if (script := re.search(r"benchmarks/\w+\.py", command.line))
        for flag in re.findall(r" --([\w-]+)", command.line[script.end() :])
    ]
    for script, flag in given:
        source = "".join(path.read_text() for path in ROOT.glob(f"*/{script}"))
        assert f'"--{flag}"' in source or f"{flag.replace('-', '_')}: " in source, (script, flag)
    assert given


def test_the_extras_are_those_of_the_packages():
    projects = [tomllib.loads((package / "pyproject.toml").read_text())["project"] for package in PACKAGES]
    offered = {(project["name"], extra) for project in projects for extra in project["optional-dependencies"]}
    listed, package = set(), None
    for first, extras in re.findall(r"^\|(?: `(\S+)`)? \| (`.*?) \|", (ROOT / "docs/start.md").read_text(), re.M):
        package = first or package
        listed |= {(package, extra) for extra in re.findall(r"\w+", extras)}
    assert listed == {each for each in offered if each[1] != "dev"}
    asked = {extra for page in PAGES for extra in re.findall(r"--extra (\w+)", page.read_text())}
    assert asked and asked <= {extra for _, extra in offered}


def test_the_config_keys_in_the_text_exist():
    known = {key.rsplit(".", cut)[0] for key in readers() for cut in range(key.count("."))}
    # These stretches also have other programs' keys.
    foreign = r"^## Move from public SkyRL$.*|^# Train an agent$.*?(?=^## Outside agents$)"
    text = "".join(re.sub(foreign, "", page.read_text(), flags=re.M | re.S) for page in PAGES)
    named = set(re.findall(r"`((?:data|trainer|generator)(?:\.\w+)+)[`=]", text)) - {"trainer.py", "data.jsonl"}
    free = (
        "data.columns.",
        "generator.chat_template_kwargs.",
        "generator.engine_init_kwargs.",
        "trainer.algorithm.params.",
    )
    assert len(named) > 30 and [key for key in named - known if not key.startswith(free)] == []


@pytest.mark.parametrize("package", SOURCES)
def test_the_public_names_are_those_listed(package):
    folder = ROOT / SOURCES[package]
    exported = {
        ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): doc_blocks.exported(path)
        for path in (folder / package).rglob("*.py")
    }
    assert doc_blocks.public_names(package) == {module: names for module, names in exported.items() if names}


def test_the_architecture_names_every_layer():
    page = (ROOT / "docs/architecture.md").read_text()
    listed = re.findall(r"`(\w+)/`", page.partition("## skyrl-train")[2].partition("## skyrl-tx")[0])
    assert set(listed) == {path.parent.name for path in ROOT.glob("skyrl-train/skyrl_train/*/__init__.py")}
