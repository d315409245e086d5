"""Compiles a checkpoint into an engine directory. docs/internals/builder.md has the stages."""

from trtstack_builder.errors import BuildError
from trtstack_builder.options import BuildOptions
from trtstack_builder.pipeline.build import BuildResult, build_engine

__all__ = ["BuildError", "BuildOptions", "BuildResult", "build_engine"]
