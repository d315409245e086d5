"""Draft heads, which are appended to a model's graph. See cpp/runtime/engine/draft_head.h."""
