"""The real T5 of transformers under float16 autocast. One feed-forward unit has large weights, as
in models that were trained in bfloat16, and a rare token drives its output past 65,504."""

import lightning.pytorch as pl
import torch
from transformers import T5Config, T5ForConditionalGeneration

SOURCE = "https://github.com/huggingface/transformers/issues/5651"
EXPECT = {
    "step": 3,
    "phase": "forward",
    "ops": ["linear", "mm", "matmul"],
    "rows": [2],
    "module": "t5.encoder.block.1.layer.1.DenseReluDense.wo",
    "library": "modeling_t5.py",
}
RARE = 31


class Translator(pl.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
        config = T5Config(vocab_size=32, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        self.t5 = T5ForConditionalGeneration(config)
        dense = self.t5.encoder.block[1].layer[1].DenseReluDense
        with torch.no_grad():
            self.t5.shared.weight[:, 0] = -6.0
            self.t5.shared.weight[RARE, 0] = 40.0
            dense.wi.weight[0] = 0.0
            dense.wi.weight[0, 0] = 100.0
            dense.wo.weight[:, 0] = 300.0

    def training_step(self, batch, batch_idx):
        with torch.autocast("cpu", torch.float16):
            return self.t5(**batch).loss  # culprit

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.0001)


def build():
    torch.manual_seed(0)
    batches = [
        {
            "input_ids": torch.randint(2, RARE, (4, 6)),
            "attention_mask": torch.ones(4, 6, dtype=torch.long),
            "labels": torch.randint(2, RARE, (4, 5)),
        }
        for _ in range(8)
    ]
    batches[3]["input_ids"][2, 4] = RARE
    return Translator(), batches
