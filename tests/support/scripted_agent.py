"""A model that reasons, speaks and calls a tool, and that answers once it has the result."""

import json

from tokenizers import AddedToken

from api.scripted_model import END_OF_TURN_ID
from api.text_fixtures import sentencepiece_tokenizer

THOUGHT, REMARK, ANSWER = "the cat", "hello world", "z"
# Token ids. Under a grammar it would write white space for ever, and never end a string.
*BLANKS, QUOTE = map(
    sentencepiece_tokenizer().token_to_id, ["▁", "<0x20>", "<0x09>", "<0x0A>", "<0x0D>", "<0x22>"]
)
# It shows all that it is given. Its last token tells the model which of its speeches is due.
TEMPLATE = (
    "{# <think> <tool_call> #}{{ tools | tojson if tools }}{{ reasoning_effort }}"
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning }}{{ m.tool_call_id }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{{ m.content }};{% endfor %}"
    "{% if messages[-1].role == 'tool' %}ANSWER"
    "{% elif enable_thinking is false %}</think>{% endif %}"
)


def agent_options(name="weather", arguments='{"city": "Oslo"}'):
    """For `engine_with_script`. The call's arguments are two tokens."""
    half = len(arguments) // 2
    call = [f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {arguments[:half]}']
    call += [f"{arguments[half:]}}}</tool_call>"]
    pieces = ["<think>", "▁the", "▁cat", "</think>", "▁hello", "▁world", *call, "</s>"]
    pieces += ["ANSWER", ANSWER]
    tokenizer = sentencepiece_tokenizer()
    new = [piece for piece in pieces if tokenizer.token_to_id(piece) is None]
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in new])
    script = map(tokenizer.token_to_id, pieces)
    return {"script": [*script, END_OF_TURN_ID], "tokenizer": tokenizer, "chat_template": TEMPLATE}
