"""Each file has `lower(node, lowering)`, which adds an operation's layers and names its outputs."""
