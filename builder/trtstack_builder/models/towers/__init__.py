"""The vision towers, which turn an image's patches into features for a decoder."""
