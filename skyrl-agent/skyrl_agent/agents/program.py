"""Runs an existing agent program, unchanged, as a command in the episode's sandbox.

The program's only connection to the outside is the proxy.
"""

import asyncio
import secrets
import shlex
import socket
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from skyrl_agent.agents.base import Agent
from skyrl_agent.config.section import Location, Several
from skyrl_agent.episode.episode import Cut, Episode
from skyrl_agent.proxy.recording import Recording
from skyrl_agent.proxy.server import chat_routes, serving
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment
from skyrl_agent.tools.shell import shown
from skyrl_gym.error import ConfigError, Error, SandboxError
from skyrl_gym.sandbox import Session

POLL_SECONDS = 0.1
MODEL_NAME = "policy"
_LIMIT_KEYS = {"memory": "sandbox.memory_mb", "processes": "sandbox.max_processes"}
# Without these, clients send traces and reports to their makers, or wait for a network that is not there.
_QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


def _existing(name: str) -> str:
    if not Path(name).is_file():
        raise ValueError(f"there is no file {name}")
    return name


class Program(Agent):
    """An agent that runs `command` and records its requests to the model.

    The command finds OpenAI's and Anthropic's variables set, and the task's text in $SKYRL_FILES/prompt.txt.
    """

    usual_max_turns: ClassVar[int | None] = 250
    takes_tools: ClassVar[bool] = False
    needs_workspace: ClassVar[bool] = True

    command: Annotated[str, Field(min_length=1)]
    files: Several[Annotated[Location, AfterValidator(_existing)]] = ()  # copied to $SKYRL_FILES
    graded_exit_codes: Literal["all"] | tuple[int, ...] = ()  # beside 0: those that are the model's doing

    async def run(self, episode: Episode, assignment: Assignment, runtime: Runtime) -> str:
        if assignment.tools or assignment.document is not None:
            raise ConfigError("a program gets a prompt and a workspace, and this task needs its own tools or document")
        recording, key, workspace = Recording(episode, MODEL_NAME), secrets.token_hex(16), runtime.workspace()
        path, port = await runtime.call(workspace.forward)
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
        async with serving(chat_routes("", MODEL_NAME, lambda request: recording, key), listener):
            process = await runtime.call(self._start, workspace, assignment, f"http://127.0.0.1:{port}", key)
            runtime.on_close(process.kill)
            while (code := await runtime.call(process.poll)) is None:
                if recording.ending is not None or episode.seconds_left <= 0:
                    await runtime.call(process.kill)
                    raise recording.ending or Cut("max_seconds")
                await asyncio.sleep(POLL_SECONDS)
        recording.check()
        if code and (limit := await runtime.call(workspace.limit_passed)):
            if not episode.trajectory.turns:
                raise Error(f"the program passed {_LIMIT_KEYS[limit]} before the model's first reply")
            raise Cut("sandbox_limit", _LIMIT_KEYS[limit])  # as a failure it would be left out, and cost nothing
        is_graded = self.graded_exit_codes == "all" or code in (0, *self.graded_exit_codes)
        if not is_graded or not episode.trajectory.turns:
            how = f"ended with exit code {code}" if code else "never asked the model"
            raise Error(f"the program {how}: {await runtime.call(process.last_output)}")
        if self.graded_exit_codes:
            episode.trajectory.metrics["exited_with_error"] = int(code != 0)
        return episode.last_reply

    def _start(self, workspace: Session, assignment: Assignment, url: str, key: str) -> "_Process":
        folder = _checked(workspace, 'mktemp -d -p "$HOME"').strip()
        texts = {Path(name).name: Path(name).read_bytes().decode(errors="surrogateescape") for name in self.files}
        texts["prompt.txt"] = f"{assignment.question}\n\n{assignment.instruction}".strip()
        for name, text in texts.items():
            _checked(workspace, f"cat > {shlex.quote(f'{folder}/{name}')}", text)
        variables = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_BASE": f"{url}/v1", "OPENAI_API_KEY": key}
        variables |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key, "SKYRL_FILES": folder}
        variables |= {name: value for name, value in _QUIET.items() if name not in workspace.settings.variables}
        command = ["env", *(f"{name}={value}" for name, value in variables.items()), "bash", "-c", self.command]
        workspace.limit_passed()  # forgets any of an earlier episode in this workspace
        return _Process(workspace, shlex.join(command), f"{folder}/output.log")


class _Process:
    """The running program. It is a background job of the persistent shell, so that the session stays free to end it."""

    def __init__(self, workspace: Session, command: str, log: str) -> None:
        self._workspace, self._log, self._ended = workspace, shlex.quote(log), False
        self._id = int(workspace.shell(f"set -m; {command} >{self._log} 2>&1 & set +m; echo $!").stdout.split()[-1])

    def poll(self) -> int | None:
        if self._workspace.shell(f"kill -0 {self._id}").ok:
            return None
        code = self._workspace.shell(f"wait {self._id}").exit_code
        self.kill()  # what it left running
        return code

    def kill(self) -> None:
        if not self._ended:
            self._ended = True
            self._workspace.shell(f"kill -9 -- -{self._id}")

    def last_output(self) -> str:
        return shown(self._workspace.run(f"tail -c 1500 {self._log}").stdout.strip(), 1500) or "(no output)"


def _checked(workspace: Session, command: str, stdin: str = "") -> str:
    if not (result := workspace.run(command, stdin=stdin)).ok:
        raise SandboxError(f"cannot prepare the program's files: {result.limit or result.stderr[-300:]}")
    return result.stdout
