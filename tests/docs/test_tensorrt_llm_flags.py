"""docs/from-tensorrt-llm.md says which values each flag takes. The commands must agree."""

import re

import pytest

from docs.pages import ROOT
from trtstack.cli.tensorrt_llm_flags import BUILD_FLAGS, SERVE_FLAGS

PAGE = (ROOT / "docs/from-tensorrt-llm.md").read_text()
BUILD_PART, SERVE_PART = PAGE.split("## trtllm-serve")
CASES = [("build", flag) for flag in BUILD_FLAGS] + [("serve", flag) for flag in SERVE_FLAGS]


@pytest.mark.parametrize(("command", "flag"), CASES, ids=lambda case: getattr(case, "name", case))
def test_a_flag_does_what_the_page_says(command, flag, trtstack, tmp_path):
    part = BUILD_PART if command == "build" else SERVE_PART
    [verdict] = re.findall(rf"^\|[^|]*`--{flag.name}`[^|]*\| (.*?)(?:\.| \|)", part, re.MULTILINE)

    def error_of(*value):
        output = ["-o", tmp_path / "engine"] if command == "build" else ["--port", 0]
        return trtstack(command, tmp_path / "absent", *output, f"--{flag.name}", *value)[2]

    other = [] if flag.is_switch else ["7"]
    if verdict == "Accepted":
        assert "absent" in error_of()
    else:
        assert re.search(rf"{flag.spelling}( 7)? is not supported: \S", error_of(*other))
    if verdict not in ("Accepted", "Refused"):
        assert "absent" in error_of(verdict.removeprefix("Only ").strip("`"))


def test_one_error_names_every_refused_flag(trtstack):
    flags = ["--max_input_len", 1024, "--gemm_plugin", "auto", "--lora_dir", "adapter"]
    status, _, err = trtstack("build", "model", "-o", "engine", *flags)
    assert status == 2 and err.count("\n") == 1
    assert re.findall(r"(\S+) \S+ is not supported", err) == ["--max-input-len", "--lora-dir"]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("compile", "trtstack --help"),
        ("build", "trtstack build --help"),
        ("run engine --beams 2", "trtstack run --help"),
    ],
)
def test_an_unknown_or_missing_word_points_to_the_help(words, advice, trtstack):
    status, _, err = trtstack(*words.split())
    assert status == 2 and err.endswith(f"See `{advice}`.\n")
