"""One build, from start to end: define, fuse, choose formats, shard, lower, install."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trtstack_builder.checkpoint.origin import hashes_of
from trtstack_builder.engine import directory
from trtstack_builder.engine.access import audience_of
from trtstack_builder.engine.config import describe_engine, write_config
from trtstack_builder.engine.engine_file import Json
from trtstack_builder.engine.rank_files import (
    Lowering,
    flat_plans,
    write_rank_files,
)
from trtstack_builder.errors import BuildError, Notify, Progress
from trtstack_builder.options import BuildOptions
from trtstack_builder.passes.shard import shard
from trtstack_builder.pipeline.prepare import PreparedBuild, prepare, preview
from trtstack_builder.pipeline.preview import BuildPreview, Tuning
from trtstack_builder.quantize.calibration import apply_to_weights
from trtstack_builder.targets.tensorrt.engine import TensorRtBuild, onnx_file_names
from trtstack_builder.targets.tensorrt.target import TensorRtTarget
from trtstack_builder.targets.weights import WeightWriter
from trtstack_machine.text_hashes import text_sha256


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
            raise BuildError(
                f"{options.qformat} needs calibration: build it with trtstack.quality.build_engine"
            )
        directory.check_free_space(Path(output_dir).expanduser().resolve(), previewed.stored_bytes)
        prepared = prepare(previewed, output_dir, options, tuning.qformats, notices.append)
        if tuning.calibration is not None:
            apply_to_weights(prepared.model.graph, tuning.calibration, tuning.qformats)
        prepared.fit_kv_cache(tuning.calibration, notices.append)
        _write(prepared, tuning, progress or (lambda *_: None), notices.append)
    return BuildResult(prepared.destination, tuple(dict.fromkeys(notices)))


def preview_build(model: str | Path, output_dir: str | Path, options: BuildOptions) -> BuildPreview:
    """Makes the checks that need no weights. It fetches none, and writes nothing."""
    with as_build_errors(model, output_dir):
        previewed = preview(model, output_dir, options)
        destination = Path(output_dir).expanduser().resolve()
        if destination.exists() and destination.samefile(previewed.source.folder):
            raise BuildError(f"{destination} holds the checkpoint: choose another output folder")
        directory.check_edits(destination, previewed.text_files.get)
        return previewed


@contextmanager
def as_build_errors(model: str | Path, output_dir: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot build {output_dir}: {error}") from error
    except MemoryError as error:
        raise BuildError(f"not enough memory to build {model}: {error}") from error


def _lowering(
    prepared: PreparedBuild, tuning: Tuning, staging: Path, progress: Progress, notify: Notify
) -> Lowering:
    options, target, precision = prepared.options, prepared.target, prepared.precision
    writer = WeightWriter(
        target,
        precision.dtype,
        options.random_weights,
        partial(progress, "Packing weights"),
        notify,
    )
    if not isinstance(target, TensorRtTarget):
        return partial(flat_plans, writer, precision)
    name = prepared.model.source.model
    build = TensorRtBuild(
        target, precision, prepared.limits, name, options, tuning.flags, progress, notify
    )
    return partial(build.lower, writer, staging)


def _write(prepared: PreparedBuild, tuning: Tuning, progress: Progress, notify: Notify) -> None:
    model, options = prepared.model, prepared.options
    directory.check_free_space(prepared.destination, prepared.preview.stored_bytes)
    kept, random = onnx_file_names(options), options.random_weights
    ranks = shard(model.graph, model.dims, prepared.shares)
    source, weights = model.source, [] if random else model.source.weight_files()
    folders = source.folder, source.tokenizer_files.path
    sources = [*folders, source.config_path, *model.text.sources, *weights, *tuning.texts]
    origin: Json = {"readable_by": audience_of(sources)}
    versions = _versions_of(weights)
    if weights and source.commit is None:
        origin["sha256"] = hashes_of(source)
    with directory.staged(prepared.destination, sources, notify, durable=not random) as staging:
        lowering = _lowering(prepared, tuning, staging, progress, notify)
        digests = write_rank_files(staging, model.graph, ranks, lowering, progress, hold=random)
        if _versions_of(weights) != versions:
            raise BuildError(f"the weights of {source.model} changed during the build")
        for name, content in model.text.files.items():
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
    progress("Writing the engine", 1, 1)


def _versions_of(files: list[Path]) -> list[tuple[int, int, int]]:
    return [(found.st_ino, found.st_size, found.st_mtime_ns) for found in map(Path.stat, files)]
