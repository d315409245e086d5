"""The tensorrt target. docs/tensorrt-target.md describes the graph that TensorRT receives."""
