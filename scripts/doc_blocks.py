"""The docs' fenced blocks, for each package's tests/test_docs.py.

A command of one of our programs is run by that package's test. Any other block is run by a test that names it in a call
of `code`. What is neither must be listed here with its reason, or skyrl-train/tests/test_docs_pages.py fails.
"""

import ast
import itertools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [page for pattern in ("*.md", "*/*.md") for page in sorted(ROOT.glob(pattern)) if page.parent.name[0] != "."]
PROGRAMS = ("skyrl-gym", "skyrl-train", "skyrl-agent", "tx")

# By a pattern in the command. Our programs still parse these, and the files and extras that any names must exist.
COMMANDS_NOT_RUN = {
    r"^(cd|source|export) ": "It only prepares the shell.",
    r"^(uv (sync|build|pip)|sudo apt)\b": "It installs. CI and tests/test_install.py do the same.",
    r"^(bash \S*(quickstart|test|integration|install|install-sandbox)\.sh|pytest)": "CI runs it.",
    r"check-gpu\.sh": "It needs a GPU. CI runs it on the pretend one.",
    r"benchmarks/\w+\.py": "A benchmark takes minutes, and a quiet machine.",
    r"^skyrl-gym prepare \w+( --set \S+)?$": "It reads the hub. The gym's test_prepare.py prepares local copies.",
    r"^skyrl-train (inference|trainer|orchestrator)": "It is, or needs, a server. See test_three_commands.py.",
    r"^skyrl-train view ": "It serves until it is stopped. See test_page.py.",
    r"placement\.policy_num": "It needs Ray, and gets a dry run. See test_ray.py.",
    r"generator\.(backend|num_inference_engines|remote_inference)": "It needs engines. See tests/inference_engines.",
    r"trainer\.(logger|remote_ckpt_path)=": "It needs a service. See test_services.py and test_remote.py.",
    r"--push ": "It needs the hub. test_in_and_out.py pushes to a stand-in.",
    r"one-card\.toml": "It needs a GPU. test_examples.py gives it a dry run.",
    r"^tx serve|tinker\.toml|backend\.name=tinker": "It is, or needs, a tx server. The integration tests use one.",
    r"^(skyrl-agent proxy|my-agent|curl)\b": "These run together, in the agent's test of the proxy's example.",
}
BLOCKS_NOT_RUN = {
    "docs/data.md#a-verifiers-environment": "It names no real package, so it is only loaded as a config.",
    "docs/data.md#an-openenv-server": "It needs a server, so it is only loaded as a config.",
    "docs/agents.md#verl": "It needs verl. The agent's test_verl.py gives verl the same keys.",
    "docs/agents.md#training-one": "It is compared with the example that test_real_model.py trains.",
    "docs/formats.md#the-run-folder": "A list of files.",
    "docs/formats.md#a-checkpoint": "A list of files.",
    "docs/formats.md#txs-state-folder": "A list of files.",
    "docs/models.md#three-ways": "A run's output. See test_ways.py.",
    "docs/tx.md#monitoring": "A server's output.",
    "docs/training.md#the-controller": "A formula.",
    "docs/agents.md#dispatchers": "A diagram.",
    "docs/agents.md#outside-agents": "A diagram.",
    "docs/architecture.md#architecture": "A diagram.",
    "docs/engines.md#weight-sync": "A diagram.",
    "docs/isolation.md#the-two-boundaries": "A diagram.",
    "docs/models.md#on-a-cpu": "A diagram.",
    "docs/scaling.md#the-processes": "A diagram.",
    "docs/start.md#how-a-run-works": "A diagram.",
    "docs/training.md#asynchronous-training": "A diagram.",
    "docs/tx.md#how-the-server-is-organised": "A diagram.",
    "docs/writing-environments.md#how-an-episode-goes": "A diagram.",
    "learnings/training-mechanics.md#appended-turns": "A diagram.",
    "learnings/training-mechanics.md#re-rendered-history": "A diagram.",
}

_HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]*)|^[ >]*(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<text>.*?)^[ >]*(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
# Other ways to start our programs, and what a shell reads before a program's name.
_SPELLINGS = {
    r"^(\w+=\S+ )+": "",
    r"^uv run (--(extra|project) \S+ )*": "",
    r"^torchrun .*-m skyrl_train ": "skyrl-train ",
}


@dataclass(frozen=True)
class Block:
    place: str  # the page, and the anchor of the heading above
    language: str
    text: str


@dataclass(frozen=True)
class Command:
    page: str
    line: str

    @property
    def program(self) -> str:
        return self.line.partition(" ")[0]

    @property
    def arguments(self) -> list[str]:
        return shlex.split(self.line)[1:]

    @property
    def runs(self) -> bool:
        return not any(re.search(pattern, self.line) for pattern in COMMANDS_NOT_RUN)


def blocks() -> Iterator[Block]:
    for page in PAGES:
        anchor = ""
        for found in _HEADING_OR_BLOCK.finditer(page.read_text("utf-8")):
            if found["heading"]:
                anchor = re.sub(r"[^\w -]", "", found["heading"]).lower().replace(" ", "-")
            else:
                yield Block(f"{page.relative_to(ROOT)}#{anchor}", found["language"], found["text"])


def code(place: str, language: str) -> str:
    texts = [block.text for block in blocks() if (block.place, block.language) == (place, language)]
    if len(texts) != 1:
        raise LookupError(f"{place} has {len(texts)} blocks of {language}, and a test expects one")
    return texts[0]


def commands(*programs: str) -> list[Command]:
    """Those of the bash blocks, in order; of any program, if none is named."""
    found = []
    for block in (block for block in blocks() if block.language == "bash"):
        for line in block.text.replace("\\\n", "").splitlines():
            parts = itertools.groupby(shlex.split(line, comments=True), lambda word: word in ("&&", "&", "||", "|"))
            for text in (shlex.join(words) for is_joint, words in parts if not is_joint):
                for pattern, plain in _SPELLINGS.items():
                    text = re.sub(pattern, plain, text)
                found.append(Command(block.place.partition("#")[0], text))
    return [command for command in found if not programs or command.program in programs]


def pages_that_run(program: str) -> list[str]:
    return sorted({command.page for command in commands(program) if command.runs})


def patched(diff: str) -> dict[Path, str]:
    """Each file of a diff, with its changes. A line that goes is followed by the one that takes its place."""
    sources = {}
    for name, changes in re.findall(r"^--- (.*)\n((?:-(?!--).*\n\+.*\n)+)", diff, re.MULTILINE):
        source = (ROOT / name).read_text("utf-8")
        for old, new in re.findall(r"^-(.*\n)\+(.*\n)", changes, re.MULTILINE):
            if source.count(old) != 1:
                raise LookupError(f"the docs change a line that {name} does not have once: {old}")
            source = source.replace(old, new)
        sources[ROOT / name] = source
    return sources


def exported(path: Path) -> set[str]:
    """A module's `__all__`, without importing it."""
    found = re.search(r"^__all__ = (\[.*?\])", path.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return set(ast.literal_eval(found[1])) if found else set()


def public_names(package: str) -> dict[str, set[str]]:
    """By module, as the docs list them."""
    rows = re.findall(rf"^\| `({package}\b[\w.]*)` \| (.*) \|$", (ROOT / "docs/public-names.md").read_text(), re.M)
    return {module: set(re.findall(r"\w+", names)) for module, names in rows}
