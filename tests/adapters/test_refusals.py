"""What cannot be applied is refused by name, and fails alone."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import trtstack.executor as trtllm
from adapters.running import request_for, run_together
from api.executor_helpers import open_executor
from support.adapters import ALL
from support.checkpoints import edit_json, edit_tensors
from trtstack.adapters.lineage import check_base

SLOW = pytest.mark.slow
WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def executor(engine_for, tiny_llama):
    with open_executor(engine_for(tiny_llama)) as opened:
        yield opened


def refusal_of(executor, adapter):
    try:
        [response] = executor.await_responses(
            executor.enqueue_request(request_for(adapter, [1, 2]))
        )
    except ValueError as error:
        return str(error)
    assert response.error_kind is trtllm.ErrorKind.REFUSED
    return response.error_msg


def setting(**fields):
    return lambda folder: edit_json(folder / "adapter_config.json", **fields)


def tensors(change):
    def edit(folder):
        save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)

    return edit


def with_tensor(name, array):
    return tensors(lambda all: all | {name: np.float32(array)})


FAULTS = {
    "peft_type = 'IA3'": setting(peft_type="IA3"),
    "alora_invocation_tokens": setting(alora_invocation_tokens=[1]),
    "lora_bias": setting(lora_bias=True),
    "something_new": setting(something_new=3),
    "init_lora_weights = 'pissa'": setting(init_lora_weights="pissa"),
    "has rank 4, but": setting(r=8),
    "alpha_pattern": setting(alpha_pattern={"(": 1}),
    "lora_magnitude_vector": setting(use_dora=True),
    "not a JSON object": lambda folder: (folder / "adapter_config.json").write_text("["),
    "adapter_config.json cannot be read": lambda folder: (folder / "adapter_config.json").unlink(),
    "pickle": lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"),
    "damaged": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]),
    "NaN": with_tensor(f"{Q}.lora_A.weight", np.full((4, 256), np.nan)),
    "another base: its model.layers.0": with_tensor(f"{Q}.lora_A.weight", np.ones((4, 128))),
    "changes model.layers.5": tensors(
        lambda all: {name.replace(".1.", ".5."): array for name, array in all.items()}
    ),
    "vision tower: merge it with PEFT": tensors(
        lambda all: {name.replace(".layers.1.", ".visual."): array for name, array in all.items()}
    ),
    "score.weight": with_tensor("base_model.model.score.weight", np.ones((2, 256))),
    "lm_head.weight is not the model's": with_tensor(
        "base_model.model.lm_head.weight", np.ones((300, 256))
    ),
    "is [304, 256]": with_tensor("base_model.model.lm_head.weight", np.ones((304, 256))),
}


@pytest.mark.parametrize("named", FAULTS)
def test_a_fault_of_the_folder(named, executor, adapter_for, tiny_llama, copy_of):
    FAULTS[named](folder := copy_of(adapter_for(tiny_llama, **ALL)))
    message = refusal_of(executor, folder)
    assert named in message and str(folder) in message
    assert executor.failure() is None


def test_whole_weights_are_for_a_merge(executor, adapter_for, tiny_llama):
    message = refusal_of(executor, adapter_for(tiny_llama, **ALL, modules_to_save=["lm_head"]))
    assert "lm_head.weight" in message and "trtstack build ADAPTER" in message


@SLOW
def test_so_is_a_matrix_that_latent_attention_absorbs(tiny_checkpoint, engine_for, adapter_for):
    checkpoint = tiny_checkpoint("deepseek_v3")
    with open_executor(engine_for(checkpoint, tp_size=2)) as executor:
        message = refusal_of(executor, adapter_for(checkpoint, target_modules=["kv_b_proj"]))
    assert "kv_b_proj" in message and "trtstack build ADAPTER" in message


def test_a_base_is_known_by_its_weights(executor, adapter_for, tiny_llama, copy_of):
    adapter, base = copy_of(adapter_for(tiny_llama, **ALL)), copy_of(tiny_llama)
    setting(base_model_name_or_path=str(base))(adapter)
    executor.check_adapter(adapter)
    edit_tensors(base, lambda all: all["model.norm.weight"].fill(1))
    assert f"another base: {base}" in refusal_of(executor, adapter)


@pytest.mark.parametrize(
    ("theirs", "fits"),
    [
        ("unsloth/meta-llama-3.1-8b-instruct-bnb-4bit", True),
        ("/mnt/of/the/trainer/model", True),
        ("meta-llama/Llama-3.1-8B", False),
        ("/gone/models--meta-llama--Llama-3.1-8B/snapshots/abc", False),
        ("someone/Llama-3.1-8B-Instruct-AWQ", False),
    ],
)
def test_or_by_its_name_on_the_hub(theirs, fits):
    engine = {"source": {"model": "meta-llama/Llama-3.1-8B-Instruct"}}
    try:
        check_base({"base_model_name_or_path": theirs}, engine)
    except ValueError as error:
        assert not fits and "another base" in str(error)
    else:
        assert fits


ROW = np.ones((1, 2 * 2 * 256), np.float16)  # of q_proj, at rank 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ((), "LoRA task 9 not found in cache"),
        ((ROW,), "given together"),
        ((ROW, [[1, 0]]), "3 or 4"),
        ((ROW, [[1, 2, 2]]), "no attn_q in layer 2"),
        ((ROW, [[9, 0, 2]]), "cross_attn_q"),
        ((ROW, [[1, 0, 3]]), "at rank 3"),
        ((ROW, [[1, 0, 1]]), "at rank 1"),
        ((ROW * np.inf, [[1, 0, 2]]), "infinite"),
        ((ROW.repeat(2, 0), [[1, 0, 2]] * 2), "twice"),
    ],
)
def test_a_fault_of_the_tensors(arguments, named, executor):
    assert named in refusal_of(executor, trtllm.LoraConfig(9, *arguments))


def test_an_older_engine_says_to_rebuild_it(adapter_for, tiny_llama):
    engine = Path(__file__).parents[1] / "compatibility" / "version-2" / "unfused"
    with open_executor(engine) as executor:
        assert "rebuild" in refusal_of(executor, adapter_for(tiny_llama, **ALL))
        assert run_together(executor, [None], [1, 2])


def test_a_merge_names_a_base_that_is_not_there(adapter_for, tiny_llama, copy_of, trtstack):
    setting(base_model_name_or_path="/no/base")(adapter := copy_of(adapter_for(tiny_llama, **ALL)))
    status, _, error = trtstack("build", adapter, "-o", adapter / "engine")
    assert status == 1 and "/no/base does not exist" in error and "base_model_name" in error
