"""A build that runs the model: to calibrate it, to measure the engine, or to meet a KL budget."""

import dataclasses
import itertools
import math
from collections import Counter
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import trtstack_builder as builder
from trtstack.engine import Engine
from trtstack.quality import checks, evaluation
from trtstack.quality.budget import Formats, Search, Upgrade
from trtstack.quality.calibrator import calibrate
from trtstack.quality.corpus.documents import sources_of
from trtstack.quality.corpus.windows import SHORTEST_WINDOW, Fingerprint, Window, read_windows
from trtstack.quality.distance import measure
from trtstack.quality.options import QualityOptions
from trtstack.quality.processor import choose_processor
from trtstack.quality.reference import (
    Reference,
    check_same_model,
    open_reference,
    renamed,
    shape_of,
)
from trtstack.quality.running import CALIBRATION, EVALUATION, SEARCH, sample_windows
from trtstack.text.tokenizer import Tokenizer
from trtstack_builder import BuildError, BuildOptions, BuildResult
from trtstack_builder.engine.directory import scratch
from trtstack_builder.errors import Progress
from trtstack_builder.options import flags_of
from trtstack_builder.pipeline.build import Tuning, as_build_errors, preview_build
from trtstack_builder.pipeline.prepare import PreparedBuild, prepare, preview
from trtstack_builder.quantize.calibration import Calibration

_CALIB_SIZE, _CALIB_LENGTH, _CALIB_BATCH_SIZE = 32, 256, 8
_PROBE_WINDOWS = 1


def build_engine(
    model: str | Path,
    output_dir: str | Path,
    options: BuildOptions,
    quality: QualityOptions | None = None,
    progress: Progress | None = None,
) -> BuildResult:
    """Like `trtstack_builder.build_engine`. On any failure, `output_dir` stays as it was."""
    quality = quality or QualityOptions()
    if quality == QualityOptions() and not options.needs_calibration:
        return builder.build_engine(model, output_dir, options, progress)
    checks.check_options(options, quality)
    previewed = preview_build(model, output_dir, options)
    needs_calibration = options.needs_calibration and not previewed.is_prequantized
    calibrates = quality.asks_for_calibration or needs_calibration
    if not (calibrates or quality.asks_for_evaluation):
        return builder.build_engine(model, output_dir, options, progress)
    checks.check_model(previewed, quality)
    destination = Path(output_dir).expanduser().resolve()
    checks.check_inputs(destination, quality)
    options = dataclasses.replace(options, revision=previewed.source.commit)  # a branch may move
    with as_build_errors(model, output_dir), scratch(destination) as locked:
        (folder := locked / "work").mkdir()  # a build locks its output's parent, so go one deeper
        build = _Build(model, options, quality, previewed, folder, progress or (lambda *_: None))
        return build.run(destination, calibrates)


class _OverBudgetError(Exception):
    def __init__(self, kl: float) -> None:
        self.kl = kl


@dataclasses.dataclass
class _Build:
    model: str | Path
    options: BuildOptions
    quality: QualityOptions
    preview: PreparedBuild
    folder: Path  # for whatever does not outlive the build
    progress: Progress
    calibration: Calibration | None = None
    tuned_on: list[Window] = dataclasses.field(default_factory=list)
    held_out: list[Window] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)
    sampling: ExitStack = dataclasses.field(default_factory=ExitStack)  # holds the writer

    def run(self, destination: Path, calibrates: bool) -> BuildResult:
        self._check(calibrates)
        # Every text is read before the slow parts, so that a bad one fails at once.
        with self.sampling:
            calibration_text = self._calibration_text() if calibrates else []
            search_text = self._search_text() if self.quality.max_kl else []
            if self.quality.asks_for_evaluation:
                size = evaluation.WINDOWS, self._eval_length
                self.held_out = self._text(self.quality.eval_text, EVALUATION, *size)
        if calibrates:
            self._calibrate(calibration_text)
        if self.quality.max_kl:
            result = self._meet_budget(destination, self.quality.max_kl, search_text)
        else:
            result = self._install(destination, {})
        return BuildResult(result.path, (*result.notices, *dict.fromkeys(self.notices)))

    def _check(self, calibrates: bool) -> None:
        """All that needs no weights."""
        quality, evaluates = self.quality, self.quality.asks_for_evaluation
        if evaluates:
            length = self._eval_length
            if quality.eval_text and quality.max_kl:
                self._read_first_half(quality.eval_text)
            elif quality.eval_text:
                self._read(quality.eval_text, 1, length)
        samples = (calibrates and not quality.calib_text) or (evaluates and not quality.eval_text)
        if samples or evaluates:
            check_same_model(shape_of(self.preview), self._reference)
        tokens = math.prod(self._calibration_size) if calibrates else 0
        writer = self._reference.writer_bytes if samples else 0
        checks.check_disk(self.folder, self.preview, quality, tokens, writer)

    @cached_property
    def _reference(self) -> Reference:
        other = self.quality.reference
        model, revision = (other, None) if other else (self.model, self.options.revision)
        positions = self.preview.dims.max_positions
        (folder := self.folder / "reference").mkdir()
        return open_reference(
            model, revision, positions, folder, self.progress, self.options.tokenizer
        )

    @cached_property
    def _writer(self) -> Engine:
        return self.sampling.enter_context(self._reference.writer())

    @property
    def _eval_length(self) -> int:
        length = min(evaluation.LENGTH, self.options.max_seq_len or self.preview.dims.max_positions)
        if length < SHORTEST_WINDOW:
            raise BuildError(f"evaluation needs a --max-seq-len of at least {SHORTEST_WINDOW}")
        return length

    @property
    def _calibration_size(self) -> tuple[int, int]:
        """Windows, and the tokens in each."""
        usual_length = min(_CALIB_LENGTH, self.preview.dims.max_positions)
        quality = self.quality
        return quality.calib_size or _CALIB_SIZE, quality.calib_max_seq_length or usual_length

    def _text(self, path: str | Path | None, purpose: str, count: int, length: int) -> list[Window]:
        if path is None:
            return sample_windows(self._writer, purpose, count, length, self.progress)
        return self._read(path, count, length)

    def _read(self, path: str | Path, count: int, length: int) -> list[Window]:
        tokenizer = Tokenizer(self._tokenizer_folder)
        avoid = Fingerprint.of(self.tuned_on)
        return read_windows(Path(path), tokenizer, count, length, avoid, self.notices.append)

    @cached_property
    def _tokenizer_folder(self) -> Path:
        for name, content in self.preview.text.files.items():
            (self.folder / name).write_bytes(content)
        return self.folder

    def _calibration_text(self) -> list[Window]:
        count, length = self._calibration_size
        windows = self._text(path := self.quality.calib_text, CALIBRATION, count, length)
        if (found := sum(map(len, windows))) < count * length:
            self.notices.append(f"{path} gave only {found:,} of {count * length:,} tokens")
        self.tuned_on += windows
        return windows

    def _search_text(self) -> list[Window]:
        if (path := self.quality.eval_text) is None:
            return self._text(None, SEARCH, evaluation.WINDOWS, self._eval_length)
        windows = self._read_first_half(path)
        self.tuned_on += windows
        return windows

    def _read_first_half(self, path: str | Path) -> list[Window]:
        length = self._eval_length
        windows = self._read(path, 2 * evaluation.WINDOWS + 1, length)  # one is lost between halves
        if len(windows) < 3:
            raise BuildError(
                f"{path} is too short for --max-kl, which needs {3 * length} tokens: some to "
                "search on, and others to confirm the result"
            )
        return windows[: (len(windows) - 1) // 2]

    def _calibrate(self, windows: list[Window]) -> None:
        (folder := self.folder / "calibration").mkdir()
        prepared = prepare(self.preview.source, self.options, {}, lambda notice: None)
        batch_size = self.quality.calib_batch_size or _CALIB_BATCH_SIZE
        self.calibration = calibrate(
            prepared, windows, batch_size, choose_processor(), folder, self.progress
        )

    def _build(
        self, folder: Path, formats: Formats, progress: Progress | None, **tuning: Any
    ) -> BuildResult:
        raised = self._raised(formats)
        tuned = Tuning(self.calibration, raised, flags=flags_of(self.quality), **tuning)
        return builder.build_engine(self.model, folder, self.options, progress, tuned)

    def _raised(self, by_unit: Formats) -> Formats:
        """By matrix, the formats that are not the one asked for."""
        asked = self.options.qformat
        formats = {m.name: by_unit.get(m.unit, asked) for m in self.preview.matrices}
        return {name: fmt for name, fmt in formats.items() if fmt != asked}

    def _install(self, destination: Path, formats: Formats) -> BuildResult:
        quality = self.quality
        given = filter(None, (quality.calib_text, quality.eval_text if quality.max_kl else None))
        texts = tuple(path for text in given for path in sources_of(Path(text)))
        return self._build(destination, formats, self.progress, assess=self._assess, texts=texts)

    def _assess(self, staged: Path) -> dict[str, Any]:
        """What config.json says of the engine's quality."""
        entries: dict[str, Any] = {}
        if self.tuned_on:
            entries["tuned_on"] = Fingerprint.of(self.tuned_on).to_json()
        if self.calibration is not None:
            text = self.quality.calib_text
            entries["calibration"] = {"text": Path(text).name if text else None}
        if self.held_out:
            engine, text = Engine.open(staged), self.quality.eval_text
            found = evaluation.compare(engine, self._reference, self.held_out, text, self.progress)
            if self.quality.max_kl and found.mean_kl > self.quality.max_kl:
                raise _OverBudgetError(found.mean_kl)
            entries["evaluation"] = dataclasses.asdict(found)
        return entries

    def _meet_budget(self, destination: Path, budget: float, windows: list[Window]) -> BuildResult:
        search, aim, best = self._search(windows), budget, np.inf
        while True:
            formats = search.smallest_within(aim)
            try:
                result = self._install(destination, formats)
            except _OverBudgetError as missed:
                best = min(best, missed.kl)
                if formats == search.most_precise:
                    raise BuildError(
                        f"no engine meets --max-kl {budget:g}: the best has a KL of {best:.3g}, "
                        "even with no weight quantized; --dtype and --kv-cache-dtype set that floor"
                    ) from None
                # The held-out text is harder than the searched one, so aim lower by as much.
                aim = 0.98 * search.kl_of(formats) * budget / missed.kl or -1
                continue
            raised = Counter(self._raised(formats).values())
            for qformat, count in raised.items():
                self.notices.append(f"--max-kl {budget:g} keeps {count} matrices in {qformat}")
            return result

    def _search(self, windows: list[Window]) -> Search:
        files = [self.folder / f"logits-{index}.npy" for index in range(len(windows))]
        for file, logits in zip(files, self._reference.scored_logits(windows), strict=True):
            np.save(file, logits)

        def trial(count: int, progress: Progress, formats: Formats) -> float:
            engine = Engine.open(self._build(self.folder / "trial", formats, progress).path)
            expected = map(np.load, files[:count])
            return measure(engine, windows[:count], expected, partial(progress, "")).mean_kl

        return Search(
            self._upgrades(),
            trial=partial(trial, len(windows), renamed(self.progress, "Trying a mix of formats")),
            probe=partial(trial, _PROBE_WINDOWS, lambda *_: None),
            report=partial(self.progress, "Measuring each layer's sensitivity"),
        )

    def _upgrades(self) -> list[Upgrade]:
        stored, on_cpu = self.options.stored_format, self.options.target == "cpu"
        # Only the cpu target's int8 has groups, which make it a step up from fp8.
        middle = ["int8"] if stored == "int4" or (stored == "fp8" and on_cpu) else []
        ladder = {
            qformat: preview(self.preview.source, self.options.with_qformat(qformat)).matrices
            for qformat in (self.options.qformat, *middle, "full_prec")
        }
        names = list(dict.fromkeys(matrix.unit for matrix in self.preview.matrices))
        upgrades = []
        for low, high in itertools.pairwise(ladder):
            extra: Counter[str] = Counter()
            for a, b in zip(ladder[low], ladder[high], strict=True):
                if a != b:
                    extra[a.unit] += b.stored_bytes - a.stored_bytes
            upgrades.append(Upgrade(low, high, names, extra))
        return upgrades
