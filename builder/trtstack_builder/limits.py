"""The most that the executor takes. The builder loads no C++, so a test holds these to its own."""

MAX_BATCH_SIZE = 1 << 15
MAX_NUM_TOKENS = 1 << 20
MAX_TOKENS_PER_BLOCK = 256
MAX_EXPERTS = 1024
MAX_GPU_EXPERTS = 512
MAX_GPU_EXPERTS_PER_TOKEN = 32
STATE_MULTIPLE = 16  # of a convolution's width, and of a recurrent head's keys and values
CONVOLUTION_TAPS = 4
