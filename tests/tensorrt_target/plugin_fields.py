"""Sound fields for each plugin. Every float is exact in float32."""

FIELDS = {
    "PagedAttention": {
        "bfloat16": 0,
        "fp8_cache": 1,
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_size": 64,
        "tokens_per_block": 32,
        "window": 100,
        "max_sequences": 8,
        "max_tokens": 128,
        "max_seq_len": 1024,
        "rope_pairs": 32,
        "scale": 0.125,
        "k_scale": 0.5,
        "v_scale": 3.0,
    },
    "RopeTable": {"pairs": 32, "magnitude": 1.25},
    "WeightOnlyGemm": {
        "bfloat16": 1,
        "float32_output": 0,
        "n": 48,
        "k": 96,
        "bits": 4,
        "e4m3": 0,
        "group_size": 32,
        "zero_points": 1,
    },
    "Int8Embedding": {"bfloat16": 0, "rows": 300, "width": 64},
}
