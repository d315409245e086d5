"""An OpenAI-compatible HTTP server over `LLM`. Most of it needs the [serve] extra."""
