"""One build, from start to end: define, fuse, choose formats, shard, lower, install."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtstack_builder.checkpoint.origin import hashes_of
from trtstack_builder.checkpoint.source import locate
from trtstack_builder.engine import directory
from trtstack_builder.engine.access import audience_of
from trtstack_builder.engine.config import describe_engine, write_config
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.engine.rank_files import rank_file_names, write_rank_files
from trtstack_builder.errors import BuildError, Notify, Progress
from trtstack_builder.options import BuildOptions
from trtstack_builder.pipeline.prepare import PreparedBuild, prepare, preview
from trtstack_builder.quantize.calibration import Calibration, apply_to_weights
from trtstack_builder.targets.tensorrt.engine import onnx_file_names
from trtstack_machine.text_hashes import text_sha256


@dataclass(frozen=True)
class Tuning:
    """All of this takes running a model, which the builder leaves to `trtstack.quality`."""

    calibration: Calibration | None = None
    qformats: Mapping[str, str] = field(default_factory=dict)  # by matrix: replaces --qformat
    # Sees the finished engine before it is installed, and returns entries for its config.json.
    assess: Callable[[Path], dict[str, Any]] | None = None
    flags: tuple[str, ...] = ()  # of `trtstack build`: those that asked for this tuning
    texts: tuple[Path, ...] = ()  # that it was tuned on: the engine is no more public than they are
    approve: Callable[[Path], None] = lambda staged: None  # sees it last of all, and may raise


@dataclass(frozen=True)
class BuildResult:
    path: Path
    notices: tuple[str, ...]  # what the user should know about this engine


def build_engine(
    model: str | Path,
    output_dir: str | Path,
    options: BuildOptions,
    progress: Progress | None = None,
    tuning: Tuning | None = None,
) -> BuildResult:
    """Compiles a hub model or a checkpoint folder. On any failure, `output_dir` stays as it was."""
    notices: list[str] = []
    tuning = tuning or Tuning()
    with as_build_errors(model, output_dir):
        previewed = preview_build(model, output_dir, options)
        if options.needs_calibration and not (tuning.calibration or previewed.is_prequantized):
            lack = f"{options.qformat} needs calibration"
            remedy = "build it with trtstack.quality.build_engine"
            if options.qformat != options.stored_format:  # the name is that of a method
                raise BuildError(f"{lack}: {remedy}")
            notices.append(f"{lack} to be at its best: {remedy}")
        destination = Path(output_dir).expanduser().resolve()
        directory.check_free_space(destination, previewed.stored_bytes)
        prepared = prepare(previewed.source, options, tuning.qformats, notices.append)
        if tuning.calibration is not None:
            apply_to_weights(prepared.graph, tuning.calibration, tuning.qformats)
        prepared.fit_kv_cache(tuning.calibration, notices.append)
        _write(prepared, destination, tuning, progress or (lambda *_: None), notices.append)
    return BuildResult(destination, tuple(dict.fromkeys(notices)))


def preview_build(name: str | Path, output_dir: str | Path, options: BuildOptions) -> PreparedBuild:
    """Makes the checks that need no weights. It fetches none, and writes nothing."""
    with as_build_errors(name, output_dir):
        directory.check_destination(destination := Path(output_dir).expanduser().resolve())
        previewed = preview(locate(name, options.revision, options.tokenizer), options)
        files = [*rank_file_names(options), *previewed.text.files, *onnx_file_names(options)]
        directory.check_destination(destination, files)
        if destination.exists() and destination.samefile(previewed.source.folder):
            raise BuildError(f"{destination} holds the checkpoint: choose another output folder")
        directory.check_edits(destination, previewed.text.files.get)
        return previewed


@contextmanager
def as_build_errors(model: str | Path, output_dir: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot build {output_dir}: {error}") from error
    except MemoryError as error:
        raise BuildError(f"not enough memory to build {model}: {error}") from error


def _write(
    prepared: PreparedBuild, destination: Path, tuning: Tuning, progress: Progress, notify: Notify
) -> None:
    source, text, options = prepared.source, prepared.text, prepared.options
    directory.check_free_space(destination, prepared.stored_bytes)
    kept, random = onnx_file_names(options), options.random_weights
    weights = [] if random else source.all_weight_files()
    folders = source.folder, source.tokenizer_files.path
    sources = [*folders, source.config_path, *text.sources, *weights, *tuning.texts]
    sources += prepared.tower.sources if prepared.tower else []
    sources += prepared.head.files if prepared.head else ()
    origin: Json = {"readable_by": audience_of(sources)}
    versions = _versions_of(weights)
    if weights and source.commit is None:
        origin["sha256"] = hashes_of(source)
    with directory.staged(destination, sources, notify, durable=not random) as staging:
        digests = write_rank_files(prepared, staging, tuning.flags, progress, notify)
        if _versions_of(weights) != versions:
            raise BuildError(f"the weights of {source.model} changed during the build")
        for name, content in text.files.items():
            (staging / name).write_bytes(content)
            digests[name] = text_sha256(content)
        files = {
            name: {"size": (staging / name).stat().st_size, "sha256": digest}
            for name, digest in digests.items()
        } | {name: {"size": (staging / name).stat().st_size, "optional": True} for name in kept}
        config = describe_engine(prepared, files, origin)
        write_config(staging, config)
        if tuning.assess is not None:
            write_config(staging, config | tuning.assess(staging))
        tuning.approve(staging)
    progress("Writing the engine", 1, 1)


def _versions_of(files: list[Path]) -> list[tuple[int, int, int]]:
    return [(found.st_ino, found.st_size, found.st_mtime_ns) for found in map(Path.stat, files)]
