"""What a front end needs around `LLM`, whatever its protocol. `metrics` needs the [serve] extra."""
