"""What requests may hold, in every front end."""

DEFAULT_QUEUE_SIZE = 1024  # sequences accepted beyond one full batch
MAX_SEQUENCES = 128  # in one request: its prompts, times the sequences of each
MAX_POOLED_INPUTS = 2048  # texts or pairs in one request to embed or score
MAX_POOLED_TOKENS = 1 << 20  # in all of them
MAX_WORDS = 256  # in a list of words
MAX_WORD_LENGTH = 256  # characters of a stop string, a bad word or a cache salt
MAX_TOKEN_SETTINGS = 4096  # biased tokens, or the tokens of a list
