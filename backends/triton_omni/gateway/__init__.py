"""An OpenAI-compatible API and a playground, on the SDK alone."""
