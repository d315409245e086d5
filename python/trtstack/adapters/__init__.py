"""Fits LoRA adapters, as PEFT or TensorRT-LLM holds them, to the matrices of one engine."""

from trtstack.adapters.reader import AdapterReader, folder_task

__all__ = ["AdapterReader", "folder_task"]
