"""The engine directory: its files, who may read them, and how it is installed."""
