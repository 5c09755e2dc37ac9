"""An endpoint with OpenAI's and Anthropic's APIs that records the exact tokens of any agent program."""
