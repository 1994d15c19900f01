"""Fine-tunes distilbert/distilgpt2, which it downloads: python -m benchmarks.rescue.gpt2

One run has a rate that ruins the model, and one is a healthy LoRA. The text is Python's own help.
"""

import contextlib
import tempfile
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lastgood
from lastgood.torch import Guard

MODEL = "distilbert/distilgpt2"
ROWS, LENGTH = 2, 48

tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), verbose=False).input_ids
passages = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]
held_out, training = passages[:16], passages[16:].split(ROWS)


def fine_tune(name, rate, steps, guarded=False, lora=False):
    """Prints the held-out loss at the end, and returns the trained weights."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, fused=True)

    def step(batch):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if guarded:
            guard = Guard(folder, model, optimizer, every_n_train_steps=0, keep=1)
            step = stack.enter_context(guard).wrap(step)
        for batch in training[:steps]:
            step(batch)
        incidents = [(i.step, i.action) for i in lastgood.incidents(folder)]
    with torch.no_grad():
        loss = model.eval()(held_out, labels=held_out).loss
    print(f"{name}: held-out loss {loss:.2f}, incidents {incidents}", flush=True)
    return torch.nn.utils.parameters_to_vector(weights)


fine_tune("pretrained", 0.0, 0)
fine_tune("well tuned, 1e-4", 1e-4, 200)
fine_tune("5e-3, unguarded", 5e-3, 200)
fine_tune("5e-3, guarded", 5e-3, 200, guarded=True)
bare = fine_tune("LoRA, unguarded", 1e-3, 150, lora=True)
kept = fine_tune("LoRA, guarded", 1e-3, 150, guarded=True, lora=True)
print("The two LoRA runs have the same weights:", torch.equal(bare, kept))
