"""Times PyTorch's FlashAttention-2 on the prefill shapes of attention_benchmark.

It attends to contiguous K and V, and does neither RoPE nor a cache write.
"""

import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
CALLS = 16


def microseconds(sequences: int, tokens: int) -> float:
    query, key, value = (
        torch.randn(sequences, tokens, heads, HEAD_SIZE, device="cuda").half().transpose(1, 2)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )

    def attend() -> None:
        torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )

    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        attend()
        with torch.cuda.graph(graph):
            for _ in range(CALLS):
                attend()

    def replay() -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / CALLS

    return statistics.median(replay() for _ in range(9))


if __name__ == "__main__":
    for sequences, tokens in ((64, 128), (8, 1000), (4, 2048), (1, 8192)):
        time = microseconds(sequences, tokens)
        rate = 2 * HEADS * HEAD_SIZE * sequences * tokens**2 / time / 1e6
        print(f"FlashAttention-2 {sequences:4} x {tokens:<6} {time:8.1f} us {rate:6.0f} TFLOP/s")
