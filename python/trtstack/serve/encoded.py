"""JSON that is written once, and sent as it is."""


class Encoded(list[bytes]):
    """One value's ASCII JSON, in parts that several values may share. Do not join long ones."""
