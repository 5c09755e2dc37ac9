"""Back ends: where replies come from, and what trains on them. Each imports its library only when it is used."""

BACKENDS = {
    "skyrl-train": "skyrl_agent.integrations.backends:SkyRLTrain",
    "tinker": "skyrl_agent.integrations.backends:Tinker",
    "openai": "skyrl_agent.integrations.backends:OpenAI",
}
