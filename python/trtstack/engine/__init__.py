"""An engine directory, as Python sees it: its description and its hashes."""

from trtstack.engine.directory import TEXT_FILES, Engine, EngineError, is_engine, rank_file

__all__ = ["TEXT_FILES", "Engine", "EngineError", "is_engine", "rank_file"]
