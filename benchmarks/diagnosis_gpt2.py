"""One diagnosis of distilgpt2, timed: python benchmarks/diagnosis_gpt2.py [TOKENS_PER_ROW]

It downloads distilbert/distilgpt2. One feed-forward unit is given a huge output weight, and only a
rare token switches it on.
"""

import sys
import tempfile
import time

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import lastgood
from lastgood.torch import Guard

ROWS, SAMPLES, BAD_SAMPLE, RARE_TOKEN = 4, 12, 7, 50000
length = int(sys.argv[1]) if sys.argv[1:] else 32

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
tokens = torch.randint(1000, (SAMPLES, length))
tokens[BAD_SAMPLE, 5] = RARE_TOKEN
with torch.no_grad():
    block = model.transformer.h[3]
    model.transformer.wte.weight[RARE_TOKEN, 0] = 500.0
    # The embedding is also the output layer, where that value would swamp the gradients.
    model.transformer.ln_f.weight[0] = model.transformer.ln_f.bias[0] = 0.0
    block.mlp.c_fc.weight[:, 0] = 0.0
    block.mlp.c_fc.weight[0, 0] = 10.0 / block.ln_2.weight[0]
    block.mlp.c_fc.bias[0] = -150.0
    block.mlp.c_proj.weight[0, 0] = 1e37
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)


def train_step(batch):
    optimizer.zero_grad()
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()


with tempfile.TemporaryDirectory() as folder:
    with Guard(folder, model, optimizer) as guard:
        step = guard.wrap(train_step)
        for index, batch in guard.steps(DataLoader(tokens, ROWS, shuffle=True)):
            began = time.monotonic()
            step(batch)
            kind = "diagnosed" if guard.last_incident else "healthy"
            print(f"step {index}, {kind}: {time.monotonic() - began:.1f} s")
    (incident,) = lastgood.incidents(folder)
    print(incident.origin)
    print("incomplete:", incident.diagnosis)
