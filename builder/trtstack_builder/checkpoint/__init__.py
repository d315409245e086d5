"""Reads Hugging Face checkpoints: safetensors and JSON only, and never their code."""
