"""Text to token ids and back. Every front end shares these."""

from trtstack.text.detokenizer import Detokenizer
from trtstack.text.length import TooManyTokens
from trtstack.text.stop_matcher import StopMatcher
from trtstack.text.tokenizer import Tokenizer

__all__ = ["Detokenizer", "StopMatcher", "Tokenizer", "TooManyTokens"]
