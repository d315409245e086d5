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
from trtstack_builder.errors import BuildError, Notify, Progress
from trtstack_builder.job import Job, outline, prepare
from trtstack_builder.options import BuildOptions
from trtstack_builder.outline import Outline, Tuning
from trtstack_builder.passes.shard import shard
from trtstack_builder.quantize.calibration import apply_to_weights
from trtstack_builder.targets.engine_file import Json
from trtstack_builder.targets.rank_files import (
    Lowering,
    flat_plans,
    write_rank_files,
)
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
        outlined = outline_build(model, output_dir, options)
        if options.needs_calibration and not (tuning.calibration or outlined.is_prequantized):
            raise BuildError(
                f"{options.qformat} needs calibration: build it with trtstack.quality.build_engine"
            )
        directory.check_free_space(Path(output_dir).expanduser().resolve(), outlined.stored_bytes)
        job = prepare(outlined, output_dir, options, tuning.qformats, notices.append)
        if tuning.calibration is not None:
            apply_to_weights(job.model.graph, tuning.calibration, tuning.qformats)
        job.fit_kv_cache(tuning.calibration, notices.append)
        _write(job, tuning, progress or (lambda *_: None), notices.append)
    return BuildResult(job.destination, tuple(dict.fromkeys(notices)))


def outline_build(model: str | Path, output_dir: str | Path, options: BuildOptions) -> Outline:
    """Makes the checks that need no weights. It fetches none, and writes nothing."""
    with as_build_errors(model, output_dir):
        outlined = outline(model, output_dir, options)
        destination = Path(output_dir).expanduser().resolve()
        if destination.exists() and destination.samefile(outlined.source.folder):
            raise BuildError(f"{destination} holds the checkpoint: choose another output folder")
        directory.check_edits(destination, outlined.text_files.get)
        return outlined


@contextmanager
def as_build_errors(model: str | Path, output_dir: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot build {output_dir}: {error}") from error
    except MemoryError as error:
        raise BuildError(f"not enough memory to build {model}: {error}") from error


def _lowering(
    job: Job, tuning: Tuning, staging: Path, progress: Progress, notify: Notify
) -> Lowering:
    options, target, precision = job.options, job.target, job.precision
    writer = WeightWriter(
        target,
        precision.dtype,
        options.random_weights,
        partial(progress, "Packing weights"),
        notify,
    )
    if not isinstance(target, TensorRtTarget):
        return partial(flat_plans, writer, precision)
    name = job.model.source.model
    build = TensorRtBuild(
        target, precision, job.limits, name, options, tuning.flags, progress, notify
    )
    return partial(build.lower, writer, staging)


def _write(job: Job, tuning: Tuning, progress: Progress, notify: Notify) -> None:
    model, options = job.model, job.options
    directory.check_free_space(job.destination, job.outline.stored_bytes)
    kept, random = onnx_file_names(options), options.random_weights
    ranks = shard(model.graph, model.dims, job.shares)
    source, weights = model.source, [] if random else model.source.weight_files()
    folders = source.folder, source.tokenizer_files.path
    sources = [*folders, source.config_path, *model.text.sources, *weights, *tuning.texts]
    origin: Json = {"readable_by": audience_of(sources)}
    versions = _versions_of(weights)
    if weights and source.commit is None:
        origin["sha256"] = hashes_of(source)
    with directory.staged(job.destination, sources, notify, durable=not random) as staging:
        lowering = _lowering(job, tuning, staging, progress, notify)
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
        config = describe_engine(job, files, origin)
        write_config(staging, config)
        if tuning.assess is not None:
            write_config(staging, config | tuning.assess(staging))
    progress("Writing the engine", 1, 1)


def _versions_of(files: list[Path]) -> list[tuple[int, int, int]]:
    return [(found.st_ino, found.st_size, found.st_mtime_ns) for found in map(Path.stat, files)]
