"""What one request may ask, beyond `frontend.limits`, so that it costs the others little."""

MAX_BYTES = 64 << 20  # of all its inputs
MAX_LOGITS = 1 << 28  # in one response
