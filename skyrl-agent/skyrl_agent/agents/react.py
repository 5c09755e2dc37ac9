"""The ReAct agent: think, call a tool, read its result, and repeat (Yao et al. 2022, "ReAct")."""

from typing import Literal

from skyrl_agent.agents.base import Agent
from skyrl_agent.agents.toolbox import Toolbox
from skyrl_agent.config.section import Section
from skyrl_agent.episode.episode import Cut, Episode
from skyrl_agent.runtime import Runtime
from skyrl_agent.tasks.base import Assignment
from skyrl_gym.envs.base_text_env import ConversationType
from skyrl_gym.error import ConfigError


class Message(Section):
    role: Literal["user", "assistant", "tool"]
    content: str


class ReAct(Agent):
    """Alternates between the model's replies and the tool calls in them.

    The first reply without a call is the answer. Calls are understood in both formats, whichever `tool_format` asks
    for.
    """

    tool_format: Literal["native", "tags"] = "native"
    system_prompt: str = "Solve the task step by step."
    describe_tools: bool = True  # without it, the system prompt or the examples must show them
    examples: tuple[Message, ...] = ()

    async def run(self, episode: Episode, assignment: Assignment, runtime: Runtime) -> str:
        if assignment.document is not None:
            raise ConfigError("this agent cannot read the task's document; set agent.name to memagent")
        toolbox, tags = Toolbox(assignment.tools), self.tool_format == "tags"
        schemas = toolbox.schemas if self.describe_tools and not tags else None
        stop = [f"</{name}>" for name in toolbox.names if tags]  # or the model would make up the result
        prompt = episode.start(self._opening(assignment, toolbox), schemas)
        while True:
            reply = await episode.ask(prompt, stop=stop)
            if not (calls := toolbox.calls(reply.text)):
                if reply.cut_off:
                    raise Cut("max_tokens", "generator.max_generate_length")
                return reply.text
            prompt = episode.extend(prompt, reply, await toolbox.answer(calls, episode, runtime))

    def _opening(self, assignment: Assignment, toolbox: Toolbox) -> ConversationType:
        messages, own = assignment.messages, []
        if messages[0]["role"] == "system" and isinstance(messages[0].get("content"), str):
            messages, own = messages[1:], [messages[0]["content"]]
        described = toolbox.described_as_tags() if self.describe_tools and self.tool_format == "tags" else ""
        system = "\n\n".join(filter(None, [self.system_prompt, *own, described, assignment.instruction]))
        examples = [example.model_dump() for example in self.examples]
        return [*([{"role": "system", "content": system}] if system else []), *examples, *messages]
