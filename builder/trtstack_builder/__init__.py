"""Compiles a checkpoint into an engine directory. docs/building.md describes the stages."""

from trtstack_builder.build import BuildResult, build_engine
from trtstack_builder.errors import BuildError
from trtstack_builder.options import BuildOptions

__all__ = ["BuildError", "BuildOptions", "BuildResult", "build_engine"]
