"""The cpu target: its formats, and the layouts of its weights."""
