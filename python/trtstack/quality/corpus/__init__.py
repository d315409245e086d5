"""The text that a model is calibrated or measured on: from a user's files to windows of tokens."""
