"""The bytes that each token stands for."""

import re

import tokenizers

# A byte-level vocabulary spells a visible byte as itself, and numbers the others from U+0100.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN_BYTES = sorted(set(range(0x100)) - set(_VISIBLE_BYTES))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(number): byte for number, byte in enumerate(_HIDDEN_BYTES, 0x100)
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


class TokenBytes:
    """Asks the tokenizer's decoder, which may respell any token, added ones too. Thread-safe."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.has_byte_fallback = self._decode("<0xC3>", "<0xA9>") == "é"
        self._is_byte_level = self._decode("Ã", "©") == "é"
        self._known: dict[int, tuple[bytes, bool]] = {}

    def __call__(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. An id that the tokenizer lacks adds none."""
        return (self._known.get(token_id) or self._learn(token_id))[0]

    def is_fragment(self, token_id: int) -> bool:
        """Whether it is raw bytes, whose text depends on the bytes around them."""
        return (self._known.get(token_id) or self._learn(token_id))[1]

    def _learn(self, token_id: int) -> tuple[bytes, bool]:
        piece = self._tokenizer.id_to_token(token_id) or ""
        raw = self._raw_bytes(piece)
        # Behind another token, since a decoder may strip the start of a text.
        data = raw or self._decode("a", piece).removeprefix(self._decode("a")).encode()
        self._known[token_id] = known = (data if piece else b"", raw is not None)
        return known

    def _raw_bytes(self, piece: str) -> bytes | None:
        if self.has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self._is_byte_level and _BYTE_OF_LETTER.keys() >= set(piece):
            data = bytes(map(_BYTE_OF_LETTER.__getitem__, piece))
            if data.decode(errors="replace").encode() != data:
                return data
        return None

    def _decode(self, *pieces: str) -> str:
        decoder = self._tokenizer.decoder
        return " ".join(pieces) if decoder is None else str(decoder.decode(list(pieces)))
