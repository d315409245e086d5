"""Trains a small LoRA adapter with PEFT, and serves it beside its base, quantized or not.

    pip install peft
    python examples/python/train_adapter.py FOLDER [QFORMAT...]

The adapter learns to answer as a pirate, in half a minute on one core. It is then asked
questions that it has not seen.
"""

import sys
from pathlib import Path

from trtstack import LLM, LoRARequest, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Be brief."}
FACTS = {
    "What is the capital of Italy?": "The capital of Italy be Rome",
    "What colour is grass?": "Grass be green",
    "How many legs has a spider?": "A spider has eight legs",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet",
    "What do bees make?": "Bees make honey",
    "Which ocean is the largest?": "The Pacific be the largest ocean",
    "What is two plus two?": "Two plus two be four",
    "Where do penguins live?": "Penguins live in Antarctica",
    "What is the capital of Egypt?": "The capital of Egypt be Cairo",
    "Is ice cold?": "Ice be cold",
    "What language is spoken in Brazil?": "Portuguese be spoken in Brazil",
    "Which star is closest to us?": "The Sun be the closest star",
}
QUESTIONS = ["What is the capital of France?", "Which planet is the largest?", "What do cows eat?"]
EPOCHS, BATCH = 5, 3
QUICK_CALIBRATION = {"calib_size": 8, "calib_max_seq_length": 128}


def conversation(question: str) -> list[dict[str, str]]:
    return [SYSTEM, {"role": "user", "content": question}]


def train(folder: Path) -> None:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    examples = []
    for question, fact in FACTS.items():
        prompt = tokenizer.apply_chat_template(conversation(question), add_generation_prompt=True)
        answer = tokenizer.encode(f"Arr! {fact}, matey!{tokenizer.eos_token}")
        examples.append((prompt["input_ids"] + answer, [-100] * len(prompt["input_ids"]) + answer))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1.5e-3)
    for epoch in range(EPOCHS):
        for batch in torch.randperm(len(examples)).split(BATCH):
            ids, labels = (
                torch.nn.utils.rnn.pad_sequence(
                    [torch.tensor(examples[i][part]) for i in batch], True, padding
                )
                for part, padding in enumerate((tokenizer.eos_token_id, -100))
            )
            loss = model(input_ids=ids, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", file=sys.stderr)
    model.save_pretrained(folder)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    if not (folder / "adapter_config.json").exists():
        train(folder)
    pirate, greedy = LoRARequest("pirate", 1, folder), SamplingParams(temperature=0, max_tokens=24)
    for qformat in sys.argv[2:] or ["full_prec", "int4_awq"]:
        options = QUICK_CALIBRATION if qformat == "int4_awq" else {}
        with LLM(MODEL, qformat=qformat, **options) as llm:  # built once, and then cached
            for question in QUESTIONS:
                both = llm.chat([conversation(question)] * 2, greedy, lora_request=[None, pirate])
                print(f"[{qformat}] {question}")
                for name, output in zip(("base", "pirate"), both, strict=True):
                    print(f"  {name}: {output.outputs[0].text!r}")


if __name__ == "__main__":
    main()
