"""The most tokens per second that plans could reach, if every operation ran at its roofline."""

from collections.abc import Sequence

import numpy as np

from trtstack.bench.profile.steps import Steps
from trtstack.bench.profile.work import Json, work_of


def speed_ceilings(plans: Sequence[Json], rates: Json, chats: int, chat_tokens: int) -> Json:
    """`rates` are a rank's, as the profiler's ceilings are. A decoding chat is half full."""
    token = chat_tokens // 2, 1
    loads = {
        "one_stream": [token],
        "all_chats": [token] * chats,
        "prefill": [(0, chat_tokens)],
    }
    steps = Steps(
        [
            {"times": [[0]], "slices": each, "num_outputs": len(each), "num_samples": len(each)}
            for each in loads.values()
        ]
    )
    seconds = np.zeros((len(plans), len(loads)))
    for rank, plan in enumerate(plans):
        for part in work_of(plan, steps):
            rate = rates["eight_bit_operations" if part.is_eight_bit else "float_operations"]
            seconds[rank] += np.maximum(part.bytes / rates["bytes_read"], part.operations / rate)
    return dict(zip(loads, map(int, steps.tokens / seconds.max(axis=0)), strict=True))
