"""auto-round's own format, which is GPTQ's layout or AWQ's under another name."""

import dataclasses

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.importers import awq, gptq
from trtstack_builder.importers.scheme import Scheme

_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def read_scheme(config: Config) -> Scheme:
    config.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    if config.size("act_bits", 16) < 16:
        raise config.error("act_bits", "is not supported")
    # Older releases name the layout within the name of a kernel.
    usual = "auto_round:awq" if "awq" in str(config.get("backend")) else "auto"
    layout = _LAYOUTS[config.choice("packing_format", _LAYOUTS, usual)]
    if layout == "awq":
        scheme = awq.read_scheme(config)
    else:
        scheme = gptq.read_scheme(config.with_fields(checkpoint_format=layout))
    return dataclasses.replace(scheme, method="auto-round")
