"""An agent program: `clients.py anthropic` or `clients.py openai-agents`, each at its defaults.

It has a conversation without streaming and one with it, and tries each again until the model has used the tool.
"""

import asyncio
import sys

looks = []


def look() -> str:
    """Looks around."""
    looks.append(1)
    return "dark"


async def with_anthropic(streamed):
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="policy",
        max_tokens=1024,
        tools=[anthropic.beta_tool(look)],
        messages=[{"role": "user", "content": "Go."}],
        stream=streamed,
    )
    runner.until_done()


async def with_openai_agents(streamed):
    import agents

    agent = agents.Agent(name="Looker", tools=[agents.function_tool(look)])
    if not streamed:
        return await agents.Runner.run(agent, "Go.")
    async for _ in agents.Runner.run_streamed(agent, "Go.").stream_events():
        pass


async def main(converse):
    for streamed in (False, True):
        looks.clear()
        while not looks:
            await converse(streamed)


if __name__ == "__main__":
    asyncio.run(main({"anthropic": with_anthropic, "openai-agents": with_openai_agents}[sys.argv[1]]))
