"""A build that runs the model: to calibrate it, to measure the engine, or to meet a budget."""

import dataclasses
import math
import shutil
from collections import Counter
from contextlib import ExitStack
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import trtstack_builder as builder
from trtstack.engine import Engine
from trtstack.quality import checks, evaluation
from trtstack.quality.budget import Formats, Search, upgrades_from
from trtstack.quality.calibrator import calibrate, corrects_drift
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
from trtstack_builder.pipeline.prepare import PreparedBuild, prepare
from trtstack_builder.quantize.calibration import Calibration

_CALIB_SIZE, CALIB_LENGTH, _CALIB_BATCH_SIZE = 32, 256, 8
FOUR_BIT_CALIB_SIZE = 64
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
    if not (calibrates or quality.scores_engines):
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
    def __init__(self, found: float) -> None:
        self.found = found  # the KL, or the bytes


@dataclasses.dataclass
class _Build:
    model: str | Path
    options: BuildOptions
    quality: QualityOptions
    preview: PreparedBuild
    folder: Path  # for whatever does not outlive the build
    progress: Progress
    calibration_text: list[Window] = dataclasses.field(default_factory=list)
    tuned_on: list[Window] = dataclasses.field(default_factory=list)
    held_out: list[Window] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)
    sampling: ExitStack = dataclasses.field(default_factory=ExitStack)  # holds the writer

    def run(self, destination: Path, calibrates: bool) -> BuildResult:
        self._check(calibrates)
        max_kl, max_size = self.quality.max_kl, self.quality.max_size
        spare = checks.spare_bytes(self.preview, max_size) if isinstance(max_size, int) else 0
        # Every text is read before the slow parts, so that a bad one fails at once.
        with self.sampling:
            self.calibration_text = self._calibration_text() if calibrates else []
            search_text = self._search_text() if self.quality.budget_flag else []
            if self.quality.asks_for_evaluation:
                size = evaluation.WINDOWS, self._eval_length
                self.held_out = self._text(self.quality.eval_text, EVALUATION, *size)
        if max_kl:
            result = self._meet_kl(destination, max_kl, self._search(search_text))
        elif isinstance(max_size, int):
            result = self._meet_size(destination, max_size, spare, self._search(search_text))
        else:
            result = self._install(destination, {})
        return BuildResult(result.path, (*result.notices, *dict.fromkeys(self.notices)))

    def _check(self, calibrates: bool) -> None:
        """All that needs no weights."""
        quality, evaluates = self.quality, self.quality.scores_engines
        if evaluates:
            length = self._eval_length
            if quality.eval_text and quality.budget_flag:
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
        usual_length = min(CALIB_LENGTH, self.preview.dims.max_positions)
        quality = self.quality
        usual_size = FOUR_BIT_CALIB_SIZE if corrects_drift(self.preview) else _CALIB_SIZE
        return quality.calib_size or usual_size, quality.calib_max_seq_length or usual_length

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
                f"{path} is too short for {self.quality.budget_flag}, which needs {3 * length} "
                "tokens: some to search on, and others to confirm the result"
            )
        return windows[: (len(windows) - 1) // 2]

    def _calibrate(self, raised: Formats | None) -> Calibration | None:
        """For an engine with these `raised` matrices, or with None for any."""
        if not self.calibration_text:
            return None
        folder = self.folder / ("for-any-mix" if raised is None else "for-one-mix")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        prepared = prepare(
            self.preview.source, self.options.without_head(), raised or {}, lambda notice: None
        )
        text = self.calibration_text, self.quality.calib_batch_size or _CALIB_BATCH_SIZE
        found = calibrate(
            prepared, *text, choose_processor(), folder, self.progress, for_any_mix=raised is None
        )
        return dataclasses.replace(found, raised=raised or {})

    @cached_property
    def _calibration_for_any_mix(self) -> Calibration | None:
        return self._calibrate(None)

    def _raised(self, by_unit: Formats) -> Formats:
        """By matrix, the formats that are not the one asked for."""
        asked = self.options.qformat
        formats = {m.name: by_unit.get(m.unit, asked) for m in self.preview.matrices}
        return {name: fmt for name, fmt in formats.items() if fmt != asked}

    def _install(self, destination: Path, formats: Formats) -> BuildResult:
        quality, raised = self.quality, self._raised(formats)
        given = quality.calib_text, quality.eval_text if quality.budget_flag else None
        texts = tuple(path for text in filter(None, given) for path in sources_of(Path(text)))
        is_bound = corrects_drift(self.preview)
        calibration = self._calibrate(raised) if is_bound else self._calibration_for_any_mix
        tuning = Tuning(calibration, raised, self._assess, flags_of(quality), texts, self._weigh)
        result = builder.build_engine(self.model, destination, self.options, self.progress, tuning)
        for qformat, count in Counter(raised.values()).items():
            self.notices.append(f"{quality.budget_flag} keeps {count} matrices in {qformat}")
        return result

    def _weigh(self, staged: Path) -> None:
        size = sum(path.stat().st_size for path in staged.rglob("*") if path.is_file())
        if isinstance(self.quality.max_size, int) and size > self.quality.max_size:
            raise _OverBudgetError(size)

    def _assess(self, staged: Path) -> dict[str, Any]:
        """What config.json says of the engine's quality."""
        entries: dict[str, Any] = {}
        if self.tuned_on:
            entries["tuned_on"] = Fingerprint.of(self.tuned_on).to_json()
        if self.calibration_text:
            text = self.quality.calib_text
            entries["calibration"] = {"text": Path(text).name if text else None}
        if self.held_out:
            engine, text = Engine.open(staged), self.quality.eval_text
            found = evaluation.compare(engine, self._reference, self.held_out, text, self.progress)
            if self.quality.max_kl and found.mean_kl > self.quality.max_kl:
                raise _OverBudgetError(found.mean_kl)
            entries["evaluation"] = dataclasses.asdict(found)
        return entries

    def _meet_kl(self, destination: Path, budget: float, search: Search) -> BuildResult:
        # Trials cannot correct drift, so where the engine will, they overstate its KL.
        overstates = self.calibration_text and corrects_drift(self.preview)
        formats, best = (
            search.least_precise if overstates else search.smallest_within(budget),
            np.inf,
        )
        while True:
            try:
                return self._install(destination, formats)
            except _OverBudgetError as missed:
                best = min(best, missed.found)
                if formats == search.most_precise:
                    raise BuildError(
                        f"no engine meets --max-kl {budget:g}: the best has a KL of {best:.3g}, "
                        "even with no weight quantized; --dtype and --kv-cache-dtype set that floor"
                    ) from None
                # Aim off by as much as the trial of these formats was.
                aim = 0.98 * search.kl_of(formats) * budget / missed.found or -1
                formats = search.smallest_within(aim)

    def _meet_size(self, destination: Path, budget: int, spare: int, search: Search) -> BuildResult:
        """Sizes are known beforehand but for padding and the like, so the engine is weighed too."""
        least = budget - spare
        spare -= checks.record_bytes(self.preview)
        while True:
            formats = search.best_within(spare)
            try:
                return self._install(destination, formats)
            except _OverBudgetError as missed:
                if formats == search.least_precise:
                    raise checks.too_small(self.preview, budget, int(missed.found)) from None
                spare = (
                    search.added_bytes(formats) * (budget - least) // (int(missed.found) - least)
                )

    def _search(self, windows: list[Window]) -> Search:
        @cache
        def expected() -> list[Path]:
            files = [self.folder / f"logits-{index}.npy" for index in range(len(windows))]
            for file, logits in zip(files, self._reference.scored_logits(windows), strict=True):
                np.save(file, logits)
            return files

        def trial(count: int, progress: Progress, formats: Formats) -> float:
            logits, folder = map(np.load, expected()[:count]), self.folder / "trial"
            tuning = Tuning(self._calibration_for_any_mix, self._raised(formats))
            engine = builder.build_engine(self.model, folder, self.options, progress, tuning).path
            return measure(
                Engine.open(engine), windows[:count], logits, partial(progress, "")
            ).mean_kl

        return Search(
            upgrades_from(self.preview),
            trial=partial(trial, len(windows), renamed(self.progress, "Trying a mix of formats")),
            probe=partial(trial, _PROBE_WINDOWS, lambda *_: None),
            report=partial(self.progress, "Measuring each layer's sensitivity"),
        )
