import pickle

import pytest

from trtstack.executor import ScoredToken, ScoredTokens

LISTED = [ScoredToken(token, -0.5 * token, [(token + 9, -0.25)]) for token in range(4)]


def test_packed_scores_read_like_a_list():
    packed = ScoredTokens()
    packed += LISTED[:3]
    packed += ScoredTokens(2, [3, 12], [-1.5, -0.25])
    assert list(packed) == LISTED == pickle.loads(pickle.dumps(packed))
    for index in (0, -1, slice(1, 3), slice(None, None, -2), slice(3, 1), slice(9, None)):
        assert packed[index] == LISTED[index]
    assert packed + LISTED == LISTED + packed == LISTED * 2
    with pytest.raises(IndexError):
        packed[4]
    with pytest.raises(ValueError, match="alternatives"):
        packed += [ScoredToken(1, 0, [])]
