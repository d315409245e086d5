"""Another name for `trtstack_machine.tensorrt_install`."""

import sys

from trtstack_machine import tensorrt_install
from trtstack_machine.tensorrt_install import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = tensorrt_install
