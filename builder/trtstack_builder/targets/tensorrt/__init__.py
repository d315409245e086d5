"""The tensorrt target. docs/internals/tensorrt.md describes the graph that TensorRT receives."""
