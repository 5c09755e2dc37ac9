"""The keys of a task file. docs/agents.md describes them."""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, ValidationInfo, model_validator

from skyrl_agent.config.section import Count, Location, Seconds, Section, Several, beside
from skyrl_gym.envs import resolve
from skyrl_gym.error import ConfigError
from skyrl_gym.rollout import SamplingParams
from skyrl_gym.sandbox import SessionSettings


class Choice(Section):
    """Selects an agent, task, tool, dispatcher or back end by name.

    The other keys go to the selected class, which checks them itself. A task file may also give the name alone.
    """

    model_config = pydantic.ConfigDict(extra="allow")

    name: str = ""  # unset: the usual one

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    def find(self, key: str, built_in: Mapping[str, str], folder: Path) -> Any:
        """Loads the class behind a built-in name, `module:Class` or `file.py:Class`.

        The first built-in is the default.
        """
        name = self.name or next(iter(built_in))
        if name not in built_in and ":" not in name:
            near = difflib.get_close_matches(name, built_in, n=1)
            hint = f"did you mean '{near[0]}'?" if near else f"give {', '.join(built_in)}, or file.py:Class"
            raise ConfigError(f"there is no {key} '{name}'; {hint}")
        return resolve(built_in.get(name) or beside(folder, name)).load()

    def build[Part: Section](self, key: str, base: type[Part], built_in: Mapping[str, str], folder: Path) -> Part:
        found = self.find(key, built_in, folder)
        if not isinstance(found, type) or not issubclass(found, base):
            raise ConfigError(f"{key}: {self.name} is not a subclass of skyrl_agent.{base.__name__}")
        try:
            return found.checked(self.model_extra or {}, folder, key)
        except TypeError as error:  # it lacks an abstract method
            raise ConfigError(f"{key}: {error}") from None


class DataConfig(Section):
    train_data: Several[Location] = ()
    val_data: Several[Location] = ()
    columns: dict[str, str] = {}


class GeneratorConfig(Section):
    model: Location | None = None
    seed: int = 0
    n_samples_per_prompt: Count = 8
    eval_n_samples_per_prompt: Count = 1
    temperature: Annotated[float, Field(ge=0)] = 1.0
    eval_temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    stop: Several[Annotated[str, Field(min_length=1)]] = ()
    retokenize_chat_history: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    max_generate_length: Count = 1024
    max_turns: Count | None = None
    max_sequence_length: Count | None = None
    max_sampled_tokens: Count | None = None
    max_seconds: Seconds = 3600.0
    mask_cut: bool = True

    set_up_timeout: Seconds = 900.0
    sample_timeout: Seconds = 1800.0
    tool_timeout: Seconds = 600.0
    grade_timeout: Seconds = 7200.0
    env_workers: Annotated[int, Field(ge=0, strict=True)] | None = None
    env_memory_gb: Annotated[float, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _limit_needs_a_worker(self) -> "GeneratorConfig":
        if self.env_memory_gb is not None and self.env_workers == 0:
            raise ValueError("env_memory_gb would have no effect, since env_workers is 0")
        return self

    def worker_count(self, usually: int) -> int:
        """How many worker processes the task and the tools get. A memory limit asks for one."""
        return max(usually, int(self.env_memory_gb is not None)) if self.env_workers is None else self.env_workers

    def within(self, context: int | None) -> "GeneratorConfig":
        """Returns these settings fitted to a model whose context length is `context` tokens."""
        if self.max_sequence_length and context and self.max_sequence_length > context:
            raise ConfigError(
                f"generator.max_sequence_length is {self.max_sequence_length}, and the model takes {context}"
            )
        return self.model_copy(update={"max_sequence_length": self.max_sequence_length or context})

    def sampling(self, *, training: bool) -> SamplingParams:
        temperature = self.temperature if training else self.eval_temperature
        truncation: dict[str, Any] = {"top_p": self.top_p, "top_k": self.top_k} if temperature else {}
        return SamplingParams(
            max_tokens=self.max_generate_length, temperature=temperature, stop=self.stop, **truncation
        )


class SandboxConfig(SessionSettings):
    environments: Several[Location] = ()

    @model_validator(mode="after")
    def _image_needs_a_container(self) -> "SandboxConfig":
        if self.image is not None and not self.in_container:
            raise ValueError("image would have no effect; set backend to docker or podman")
        return self


class TaskFile(Section):
    version: Literal[1] = 1
    agent: Choice = Choice()
    task: Choice = Choice()
    tools: Several[Choice] = ()
    data: DataConfig = DataConfig()
    generator: GeneratorConfig = GeneratorConfig()
    dispatcher: Choice = Choice()
    sandbox: SandboxConfig = SandboxConfig()
    backend: Choice = Choice()
    trainer: dict[str, Any] = {}
    _folder: Path = Path()

    @model_validator(mode="after")
    def _remember_folder(self, info: ValidationInfo) -> "TaskFile":
        if info.context:
            self._folder = info.context["folder"].absolute()
        return self

    def for_comparison(self, **selection: Any) -> dict[str, Any]:
        """Returns the settings as JSON data, to compare with those of a stored run.

        Defaults are left out, so that a key which a later release adds does not make a stored run look different.
        """
        sections = json.loads(json.dumps(self.model_dump(exclude_defaults=True, **selection), default=str))
        for tool in sections.get("tools", ()):
            if tool.get("name") == "mcp":  # their values may be secret
                tool |= {key: sorted(tool[key]) for key in ("env", "headers") if tool.get(key)}
        return {key: section for key, section in sections.items() if section}

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def model(self) -> str:
        if self.generator.model is None:
            raise ConfigError("the key 'generator.model' is required")
        return self.generator.model
