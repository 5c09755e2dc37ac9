"""An agent's side of an episode: prompts in, replies out, every token recorded and every limit held."""
