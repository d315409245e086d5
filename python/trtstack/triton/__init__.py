"""A Triton model repository with TensorRT-LLM's names.

Triton runs each Python model in a process of its own. One model, `host`, owns the engine; the
public ones, each a `front`, relay their requests to it over a `link`. They are not ensembles over
it because Triton does not pass a cancellation on to an ensemble's running step.
"""
