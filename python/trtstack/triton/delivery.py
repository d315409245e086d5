"""How a request's sequences are divided among responses.

Triton does not say how a request came. HTTP's `generate` and unary calls take one response, and
TensorRT-LLM's stream clients read one sequence from each. So those are told by what they send.
"""

import enum

from trtstack.triton.inputs import Inputs

# inflight_batcher_llm_client.py names no outputs, but always sends all of these.
_TOKEN_CLIENTS_INPUTS = {"streaming", "beam_width", "end_id", "pad_id"}
_TOKEN_CLIENTS_INPUTS |= {"temperature", "runtime_top_k", "runtime_top_p"}


class Delivery(enum.Enum):
    TOGETHER = enum.auto()
    BY_ROW = enum.auto()  # with all of its beams
    BY_SEQUENCE = enum.auto()
    BY_STEP = enum.auto()


def choose_delivery(inputs: Inputs, num_sequences: int) -> Delivery:
    """Raises ValueError rather than give a client fewer sequences than it asked for."""
    model, streams = inputs.model, inputs.rows[0].get("stream", False)
    if any(row.get("stream", False) != streams for row in inputs.rows):
        raise ValueError("the rows of one request must all stream, or none")
    has_beams = inputs.rows[0].get("beam_width", 1) > 1
    if any((row.get("beam_width", 1) > 1) != has_beams for row in inputs.rows):
        raise ValueError("the rows of one request must all have a beam_width above 1, or none")
    if streams and model.is_decoupled and not has_beams:
        return Delivery.BY_STEP
    if streams and not (model.is_decoupled or model.gathers_streams):
        raise ValueError("this repository was written with --no-decoupled, so it cannot stream")
    count, parts = (len(inputs.rows), "rows") if has_beams else (num_sequences, "sequences")
    if count == 1 or not (streams or _reads_one_sequence_a_response(inputs)):
        return Delivery.TOGETHER
    if not model.is_decoupled:
        raise ValueError(
            f"this request needs a response for each of its {count} {parts}, but "
            f"{model.interface} can send only one: run `trtstack triton` with --decoupled"
        )
    return Delivery.BY_ROW if has_beams else Delivery.BY_SEQUENCE


def _reads_one_sequence_a_response(inputs: Inputs) -> bool:
    if inputs.model.response_per_sequence or inputs.names >= _TOKEN_CLIENTS_INPUTS:
        return True
    wanted = {tensor.name for tensor in inputs.outputs}
    names_its_outputs = len(wanted) < inputs.model.num_outputs  # naming none asks for all
    return names_its_outputs and not wanted.isdisjoint({"batch_index", "sequence_index"})
