"""The engine directory: its config.json, who may read it, and how it is installed."""
