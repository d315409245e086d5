"""What one request may ask, so that it costs the others little."""

MAX_BYTES = 64 << 20  # of all its inputs
MAX_SEQUENCES = 128  # rows times num_return_sequences, if that is above 1
MAX_WORDS = 256  # stop words, or bad words
MAX_TOKEN_SETTINGS = 4096  # biased words, or the tokens of a word list
MAX_WORD_LENGTH = 256  # characters of a word or a cache salt
MAX_LOGITS = 1 << 28  # in one response
DEFAULT_QUEUE_SIZE = 1024  # sequences accepted beyond one full batch
