"""A Triton model repository with TensorRT-LLM's names.

Every model runs on our own backend, cpp/triton. It holds each request until that has ended, and
passes it over a `link` to the one `worker` process of its engine. `front` and `host` do the same,
as far as Triton's Python backend lets them, for repositories that name those two modules.
"""
