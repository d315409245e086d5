import random
import tracemalloc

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
        count, shortest = rng.choice([(3, 2), (2, 1), (40, 6)])
        stops = ["".join(rng.choices("abc", k=rng.randint(shortest, 8))) for _ in range(count)]
        matcher, size = StopMatcher(stops), rng.randint(1, 8)
        shown = "".join(matcher.push(text[i : i + size]) for i in range(0, len(text), size))
        assert (shown + matcher.flush(), matcher.match) == first_stop(text, stops)


def test_only_what_a_stop_could_go_on_from_is_held():
    rng = random.Random(0)
    for _ in range(500):
        stops = ["".join(rng.choices("ab", k=rng.randint(1, 6))) for _ in range(4)]
        starts = {stop[:end] for stop in stops for end in range(len(stop))}
        matcher, text, shown = StopMatcher(stops), "", ""
        for _ in range(10):
            text += (piece := "".join(rng.choices("ab", k=rng.randint(0, 3))))
            shown += matcher.push(piece, may_stop=False)
            assert shown + max(filter(text.endswith, starts), key=len) == text


def test_long_stops_that_nearly_match():
    stops = ["a" * 5000 + letter for letter in "bcd"]
    matcher = StopMatcher(stops)
    shown = "".join(map(matcher.push, "a" * 20_000 + "x" + "a" * 5001 + "c"))
    assert (shown, matcher.match) == ("a" * 20_000 + "xa", stops[1])


def test_sequences_share_the_work_on_their_stops():
    stops = [f"{'a' * 255}{number}" for number in range(5000)]
    tracemalloc.start()
    matchers = []
    sizes = []
    for _ in range(50):
        matchers.append(StopMatcher(list(stops)))
        matchers[-1].push("a" * 300)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] < 2 * sizes[0]
