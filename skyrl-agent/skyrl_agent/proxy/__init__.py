"""An OpenAI-compatible endpoint that records the exact tokens of any agent program."""
