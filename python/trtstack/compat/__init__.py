"""TensorRT-LLM's and vLLM's names for things, and what each means here.

docs/from-tensorrt-llm.md says what still differs.
"""
