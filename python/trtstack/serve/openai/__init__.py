"""OpenAI's protocol: its requests, and the wording of its replies."""
