"""Says how to reach an MCP server, checks that without starting it, and keeps its secrets out of messages."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Annotated, Any, Self

import httpx
import pydantic

from skyrl_gym.endpoint import check_url
from skyrl_gym.error import ConfigError

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SHORTEST_SECRET = 4  # characters; hiding every "1" would only garble a message

type _Seconds = Annotated[float, pydantic.Field(gt=0, le=10**6)]


class MCPSettings(pydantic.BaseModel):
    """The arguments of `MCPToolGroup`."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    command: str | None
    args: list[str]
    env: dict[str, str] = pydantic.Field(repr=False)
    cwd: Path | None
    url: str | None = pydantic.Field(repr=False)
    headers: dict[str, str] = pydantic.Field(repr=False)
    tools: Annotated[list[str], pydantic.Field(min_length=1)] | None
    timeout: _Seconds
    start_timeout: _Seconds
    secrets: set[str] = pydantic.Field(default_factory=set, repr=False)

    @classmethod
    def read(cls, **given: Any) -> Self:
        try:
            settings = cls(**given)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]  # without its input, which may be a secret
            raise ConfigError(f"an MCP server's '{'.'.join(map(str, problem['loc']))}': {problem['msg']}") from None
        if (settings.command is None) == (settings.url is None):
            raise ConfigError("an MCP server needs one of 'command' (a program to start) and 'url', not both")
        kind, foreign = ("url", ("args", "env", "cwd")) if settings.command is None else ("command", ("headers",))
        if unused := [key for key in foreign if getattr(settings, key)]:
            raise ConfigError(f"an MCP server with a '{kind}' takes no '{unused[0]}'")
        settings.env = settings._expanded(settings.env)
        settings.headers = settings._expanded(settings.headers)
        if settings.command is None:
            settings._check_url(str(settings.url))
        else:
            settings._check_command(settings.command)
        return settings

    @property
    def label(self) -> str:
        """What messages call the server."""
        if self.url is None:
            return f"the MCP server '{self.command}'"
        return f"the MCP server at {httpx.URL(self.url).copy_with(userinfo=b'', query=None)}"

    def redacted(self, text: str) -> str:
        secrets = [secret for secret in self.secrets if len(secret) >= _SHORTEST_SECRET]
        forms = {form for secret in secrets for form in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1])}
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, "***")
        return text

    def _expanded(self, values: dict[str, str]) -> dict[str, str]:
        """Replaces each `${NAME}` with that environment variable, and notes the values as secrets."""

        def variable(found: re.Match[str]) -> str:
            if found[1] not in os.environ:
                raise ConfigError(f"an MCP server needs the environment variable {found[1]}, which is not set")
            self.secrets.add(os.environ[found[1]])
            return os.environ[found[1]]

        expanded = {key: _VARIABLE.sub(variable, value) for key, value in values.items()}
        self.secrets.update(expanded.values())
        return expanded

    def _check_url(self, url: str) -> None:
        try:
            parsed = check_url(url)
        except ConfigError:
            raise ConfigError("an MCP server's 'url' must have the form http://host:port/path") from None
        for key, value in self.headers.items():
            if not re.fullmatch(r"[!-9;-~]+", key) or not re.fullmatch(r"([!-~]([ -~]*[!-~])?)?", value):
                raise ConfigError("an MCP server's 'headers' must be printable ASCII, with no space at either end")
            self.secrets.add(value.rpartition(" ")[2])  # the token of "Bearer <token>"
        self.secrets.update([parsed.password, *parsed.params.values()])

    def _check_command(self, command: str) -> None:
        if self.cwd is not None:
            self.cwd = self.cwd.expanduser().absolute()
            if not self.cwd.is_dir():
                raise ConfigError(f"an MCP server's 'cwd': there is no folder {self.cwd}")
        program = os.path.join(self.cwd or "", command) if os.sep in command else command
        if shutil.which(program, path=self.env.get("PATH")) is None:
            first, *rest = command.split() or [""]
            hint = "; its arguments go in 'args'" if rest else ""
            raise ConfigError(f"an MCP server's 'command': there is no program '{first}{' ...' * bool(rest)}'{hint}")
