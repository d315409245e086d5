"""Another name for `trtstack_machine.gpu`."""

import sys

from trtstack_machine import gpu
from trtstack_machine.gpu import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = gpu
