"""A build that runs the model: to calibrate it, to measure the engine, or to meet a KL budget."""

import dataclasses
import itertools
from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import trtstack_builder as builder
from trtstack.engine import Engine
from trtstack.quality import checks, evaluation
from trtstack.quality.budget import Formats, Search, Step
from trtstack.quality.distance import measure
from trtstack.quality.options import QualityOptions
from trtstack.quality.reference import check_same_model, open_reference, renamed
from trtstack.quality.running import CALIBRATION_SEED, SEARCH_SEED, sample_windows, scored_logits
from trtstack.quality.windows import SHORTEST_WINDOW, Fingerprint, Window, read_windows
from trtstack.text.tokenizer import Tokenizer
from trtstack_builder import BuildError, BuildOptions, BuildResult
from trtstack_builder.build import outline_build
from trtstack_builder.engine_dir import scratch
from trtstack_builder.errors import Progress
from trtstack_builder.options import flags_of
from trtstack_builder.outline import Outline, Tuning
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
    outline = outline_build(model, output_dir, options)
    needs_calibration = options.needs_calibration and not outline.is_prequantized
    calibrates = quality.asks_for_calibration or needs_calibration
    if not (calibrates or quality.asks_for_evaluation):
        return builder.build_engine(model, output_dir, options, progress)
    checks.check_model(outline, quality, calibrates)
    destination = Path(output_dir).expanduser().resolve()
    checks.check_disk(destination, outline, quality, calibrates)
    options = dataclasses.replace(options, revision=outline.source.commit)  # a branch may move
    with scratch(destination) as locked:
        (folder := locked / "work").mkdir()  # a build locks its output's parent, so go one deeper
        build = _Build(model, options, quality, outline, folder, progress or (lambda *_: None))
        return build.run(destination, calibrates)


class _OverBudgetError(Exception):
    def __init__(self, kl: float) -> None:
        self.kl = kl


@dataclasses.dataclass
class _Build:
    model: str | Path
    options: BuildOptions
    quality: QualityOptions
    outline: Outline
    folder: Path  # for whatever does not outlive the build
    progress: Progress
    calibration: Calibration | None = None
    tuned_on: list[Window] = dataclasses.field(default_factory=list)
    held_out: list[Window] = dataclasses.field(default_factory=list)
    notices: list[str] = dataclasses.field(default_factory=list)

    def run(self, destination: Path, calibrates: bool) -> BuildResult:
        # Every text is read before the slow parts, so that a bad one fails at once.
        if self.quality.eval_text:
            self._read(self.quality.eval_text, 1, self._eval_length)
        calibration_text = self._calibration_text() if calibrates else []
        search_text = self._search_text() if self.quality.max_kl else []
        if self.quality.asks_for_evaluation:
            self.held_out = self._held_out_text()
        if calibrates:
            self._calibrate(calibration_text)
        if self.quality.max_kl:
            result = self._meet_budget(destination, self.quality.max_kl, search_text)
        else:
            result = self._install(destination, {})
        return BuildResult(result.path, (*result.notices, *self.notices))

    @cached_property
    def _reference(self) -> Engine:
        other = self.quality.reference
        model, revision = (other, None) if other else (self.model, self.options.revision)
        positions = self.outline.dims.max_positions
        return open_reference(model, revision, positions, self.folder / "reference", self.progress)

    @property
    def _eval_length(self) -> int:
        length = min(evaluation.LENGTH, self.options.max_seq_len or self.outline.dims.max_positions)
        if length < SHORTEST_WINDOW:
            raise BuildError(f"evaluation needs a --max-seq-len of at least {SHORTEST_WINDOW}")
        return length

    def _read(self, path: str | Path, count: int, length: int) -> list[Window]:
        tokenizer = Tokenizer(self._tokenizer_folder)
        return read_windows(Path(path), tokenizer, count, length, Fingerprint.of(self.tuned_on))

    @cached_property
    def _tokenizer_folder(self) -> Path:
        for name, content in self.outline.text_files.items():
            (self.folder / name).write_bytes(content)
        return self.folder

    def _calibration_text(self) -> list[Window]:
        count, positions = self.quality.calib_size or _CALIB_SIZE, self.outline.dims.max_positions
        length = self.quality.calib_max_seq_length or min(_CALIB_LENGTH, positions)
        if (path := self.quality.calib_text) is None:
            report = partial(self.progress, "Sampling text to calibrate on")
            windows = sample_windows(self._reference, CALIBRATION_SEED, count, length, report)
        else:
            windows = self._read(path, count, length)
        if (found := sum(map(len, windows))) < count * length:
            self.notices.append(f"{path} gave only {found:,} of {count * length:,} tokens")
        self.tuned_on += windows
        return windows

    def _search_text(self) -> list[Window]:
        count, length = evaluation.WINDOWS, self._eval_length
        if (path := self.quality.eval_text) is None:
            report = partial(self.progress, "Sampling text to search on")
            return sample_windows(self._reference, SEARCH_SEED, count, length, report)
        windows = self._read(path, 2 * count + 1, length)  # one is lost between the two halves
        if len(windows) < 3:
            raise BuildError(
                f"{path} is too short for --max-kl, which needs {3 * length} tokens: some to "
                "search on, and others to confirm the result"
            )
        windows = windows[: (len(windows) - 1) // 2]
        self.tuned_on += windows
        return windows

    def _held_out_text(self) -> list[Window]:
        count, length, path = evaluation.WINDOWS, self._eval_length, self.quality.eval_text
        windows = self._read(path, count, length) if path else None
        reference = self._reference  # even for a file: it may be refused, and should be so early
        return windows or evaluation.fresh_samples(reference, count, length, self.progress)

    def _calibrate(self, windows: list[Window]) -> None:
        self.progress("Loading the model for calibration", 0, 1)
        batch_size = self.quality.calib_batch_size or _CALIB_BATCH_SIZE
        try:
            from trtstack_builder.quantize.modelopt import calibrate  # imports torch

            self.calibration = calibrate(
                self.outline, self.options, windows, batch_size, self.folder, self.progress
            )
        except ImportError as error:
            raise BuildError(
                f"calibration cannot load its libraries ({error}): run "
                "`pip install '.[quantize]'` in trtstack's source folder"
            ) from None

    def _build(
        self, folder: Path, formats: Formats, progress: Progress | None, **tuning: Any
    ) -> BuildResult:
        raised = self._raised(formats)
        tuned = Tuning(self.calibration, raised, flags=flags_of(self.quality), **tuning)
        return builder.build_engine(self.model, folder, self.options, progress, tuned)

    def _raised(self, by_unit: Formats) -> Formats:
        """By matrix, the formats that are not the one asked for."""
        asked = self.options.qformat
        formats = {m.name: by_unit.get(m.unit, asked) for m in self.outline.matrices}
        return {name: fmt for name, fmt in formats.items() if fmt != asked}

    def _install(self, destination: Path, formats: Formats) -> BuildResult:
        return self._build(destination, formats, self.progress, assess=self._assess)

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
            check_same_model(engine, self._reference)
            found = evaluation.compare(engine, self._reference, self.held_out, text, self.progress)
            if self.quality.max_kl and found.mean_kl > self.quality.max_kl:
                raise _OverBudgetError(found.mean_kl)
            entries["evaluation"] = dataclasses.asdict(found)
        return entries

    def _meet_budget(self, destination: Path, budget: float, windows: list[Window]) -> BuildResult:
        search, aim, best = self._search(destination, windows), budget, np.inf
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

    def _search(self, destination: Path, windows: list[Window]) -> Search:
        files = [self.folder / f"logits-{index}.npy" for index in range(len(windows))]
        for file, logits in zip(files, scored_logits(self._reference, windows), strict=True):
            np.save(file, logits)

        def trial(count: int, progress: Progress, formats: Formats) -> float:
            engine = Engine.open(self._build(self.folder / "trial", formats, progress).path)
            expected = map(np.load, files[:count])
            return measure(engine, windows[:count], expected, partial(progress, "")).mean_kl

        return Search(
            self._steps(destination),
            trial=partial(trial, len(windows), renamed(self.progress, "Trying a mix of formats")),
            probe=partial(trial, _PROBE_WINDOWS, lambda *_: None),
            report=partial(self.progress, "Measuring each layer's sensitivity"),
        )

    def _steps(self, destination: Path) -> list[Step]:
        stored, on_cpu = self.options.stored_format, self.options.target == "cpu"
        # Only the cpu target's int8 has groups, which make it a step up from fp8.
        middle = ["int8"] if stored == "int4" or (stored == "fp8" and on_cpu) else []
        ladder = {
            qformat: outline_build(self.model, destination, self.options.with_qformat(qformat))
            for qformat in (self.options.qformat, *middle, "full_prec")
        }
        names = list(dict.fromkeys(matrix.unit for matrix in self.outline.matrices))
        steps = []
        for low, high in itertools.pairwise(ladder):
            extra: Counter[str] = Counter()
            for a, b in zip(ladder[low].matrices, ladder[high].matrices, strict=True):
                if a != b:
                    extra[a.unit] += b.stored_bytes - a.stored_bytes
            steps.append(Step(low, high, names, extra))
        return steps
