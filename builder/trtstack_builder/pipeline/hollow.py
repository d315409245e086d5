"""A cuda engine with a model's true plans and sizes, whose weights are holes in sparse files."""

from pathlib import Path

from trtstack_builder.checkpoint.source import Source
from trtstack_builder.engine.config import describe_engine, write_config
from trtstack_builder.engine.rank_files import write_rank_files
from trtstack_builder.options import BuildOptions
from trtstack_builder.pipeline.prepare import PreparedBuild, prepare_for_sizes


def write_hollow_engine(source: Source, options: BuildOptions, folder: Path) -> PreparedBuild:
    """Reads the config alone. The result can be sized, but its hashes keep it from running."""
    assert options.target == "cuda"
    prepared = prepare_for_sizes(source, options)
    names = write_rank_files(prepared, folder, (), lambda *_: None, lambda _: None)
    files = {name: {"size": (folder / name).stat().st_size, "sha256": ""} for name in names}
    write_config(folder, describe_engine(prepared, files, {}))
    return prepared
