import random

import pytest

from trtstack.text import StopMatcher


def test_text_that_could_begin_a_stop_is_held_then_released():
    matcher = StopMatcher(["hijklmn"])
    assert [matcher.push(piece) for piece in ("efgh", "ijk", "X", "hi")] == ["efg", "", "hijkX", ""]
    assert matcher.match is None
    assert matcher.flush() == "hi"


@pytest.mark.parametrize(("include", "expected"), [(False, "efg"), (True, "efghijklmn")])
def test_a_stop_that_spans_pieces_ends_the_text(include, expected):
    matcher = StopMatcher(["hijklmn"], include_match=include)
    shown = [matcher.push(piece) for piece in ("efgh", "ijk", "lmnop", "qrs")]
    assert "".join(shown) + matcher.flush() == expected
    assert matcher.match == "hijklmn"


def test_a_stop_that_ends_too_early_is_plain_text():
    matcher = StopMatcher(["ab", "abc!"])
    assert matcher.push("xab", may_stop=False) == "x"
    assert matcher.push("cd") == "abcd"
    assert matcher.push("a", may_stop=False) + matcher.push("b") == ""
    assert matcher.match == "ab"


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            match = max(matches, key=len)
            return text[: end - len(match)], match
    return text, None


def test_any_cut_gives_what_reading_letter_by_letter_gives():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=30))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 6))) for _ in range(3)]
        matcher, size = StopMatcher(stops), rng.randint(1, 8)
        shown = "".join(matcher.push(text[i : i + size]) for i in range(0, len(text), size))
        assert (shown + matcher.flush(), matcher.match) == first_stop(text, stops)
