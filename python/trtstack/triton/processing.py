"""The models `preprocessing` and `postprocessing`, which turn text into tokens and back."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from trtstack.frontend.limits import MAX_SEQUENCES
from trtstack.llm import LLM
from trtstack.triton import arrays
from trtstack.triton.inputs import Fields, Inputs
from trtstack.triton.limits import MAX_LOGITS
from trtstack.triton.requests import bias_of, decoded, spellings_of, tokenizer_of
from trtstack.triton.responses import padded, tensor_parts


def _tokenize(given: Fields, llm: LLM) -> Fields:
    fields, tokenizer = decoded(given), tokenizer_of(llm)
    ids = tokenizer.encode(fields["text_input"], max_tokens=llm.limits.max_seq_len)
    end_id = _special_id(llm, "eos_token", next(iter(llm.engine.eos_token_ids), -1))
    pad_id = fields.get("pad_id", _special_id(llm, "pad_token", end_id))
    bias = bias_of(fields, tokenizer)
    dense = np.zeros(llm.limits.vocab_size if bias else 0, np.float32)
    dense[list(bias)] = list(bias.values())
    return {
        "INPUT_ID": ids,
        "REQUEST_INPUT_LEN": [len(ids)],
        "DECODER_INPUT_ID": [pad_id],
        "REQUEST_DECODER_INPUT_LEN": [1],
        "BAD_WORDS_IDS": _word_list(spellings_of(fields.get("bad_words", ()), tokenizer)),
        "STOP_WORDS_IDS": _word_list(spellings_of(fields.get("stop_words", ()), tokenizer)),
        "EMBEDDING_BIAS": dense,
        "REQUEST_OUTPUT_LEN": [fields["max_tokens"]],
        "OUT_END_ID": [fields.get("end_id", end_id)],
        "OUT_PAD_ID": [pad_id],
        "OUT_PROMPT_TABLE_EXTRA_IDS": [0] * len(ids),
    }


def _detokenize(fields: Fields, llm: LLM) -> Fields:
    beams, lengths = fields["TOKENS_BATCH"], fields["SEQUENCE_LENGTH"].tolist()
    if len(lengths) != len(beams):
        raise ValueError(f"SEQUENCE_LENGTH has {len(lengths)} entries for {len(beams)} sequences")
    most = min(beams.shape[1], llm.limits.max_seq_len)
    sequences = []
    for tokens, length in zip(beams, lengths, strict=True):
        if not 0 <= length <= most:
            raise ValueError(f"SEQUENCE_LENGTH is {length}, and not within 0 to {most}")
        sequences.append(tokens[:length][tokens[:length] >= 0].tolist())  # -1 pads
    texts = tokenizer_of(llm).backend.decode_batch(sequences, skip_special_tokens=True)
    return {"OUTPUT": [text.encode() for text in texts]}


PROCESSORS: dict[str, Callable[[Fields, LLM], Fields]] = {
    "preprocessing": _tokenize,
    "postprocessing": _detokenize,
}


def check_processing(inputs: Inputs, vocab_size: int) -> None:
    rows = inputs.rows
    count = sum(len(row.get("TOKENS_BATCH", ())) for row in rows)
    if count > max(len(rows), MAX_SEQUENCES):
        raise ValueError(f"TOKENS_BATCH has {count} sequences; the limit is {MAX_SEQUENCES}")
    if "embedding_bias_words" in rows[0] and len(rows) * vocab_size > MAX_LOGITS:
        raise ValueError(f"EMBEDDING_BIAS would pass {MAX_LOGITS} values: send fewer rows")


def stack_rows(rows: Sequence[Fields], inputs: Inputs) -> list[bytes]:
    parts = []
    for output in inputs.outputs:
        values = [np.array(row[output.name], arrays.DTYPES[output.dtype]) for row in rows]
        if output.dtype == "STRING":
            array = np.concatenate(values)
        elif output.name == "INPUT_ID":
            array = padded([values], rows[0]["OUT_PAD_ID"][0])[0]
        else:
            array = padded([values], -1 if output.name.endswith("_WORDS_IDS") else 0)[0]
        parts += tensor_parts(output, array)
    return parts


def _special_id(llm: LLM, role: str, otherwise: int) -> int:
    tokenizer = tokenizer_of(llm)
    return tokenizer.added_ids.get(tokenizer.named_tokens.get(role, ""), otherwise)


def _word_list(words: Sequence[Sequence[int]]) -> list[list[int]]:
    """Its first row holds the words end to end, and its second their ends, padded with -1."""
    tokens = [*itertools.chain(*words)] or [0]
    ends = [*itertools.accumulate(len(word) for word in words if word)]
    return [tokens, ends + [-1] * (len(tokens) - len(ends))]
