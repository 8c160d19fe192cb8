"""Writes tiny Llama checkpoints, each with the logits that Transformers computes from it.

Run it in this folder, with torch and transformers installed.
"""

import json
import pathlib

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = dict(vocab_size=48, hidden_size=24, intermediate_size=40, num_attention_heads=4, max_position_embeddings=256)
LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
LINEAR = dict(rope_type="linear", rope_theta=10000.0, factor=2.0)
MODELS = {
    "f32": (torch.float32, "1GB", dict(num_hidden_layers=2, num_key_value_heads=2)),
    "bf16-sharded-tied-llama3": (
        torch.bfloat16,
        "20KB",
        dict(num_hidden_layers=3, num_key_value_heads=1, head_dim=8, tie_word_embeddings=True, rope_parameters=LLAMA3),
    ),
    "f16-linear": (torch.float16, "1GB", dict(num_hidden_layers=1, rms_norm_eps=1e-3, rope_parameters=LINEAR)),
}
LENGTHS = [1, 2, 17, 64, 150, 151, 200]

for name, (dtype, shard_size, options) in MODELS.items():
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES, **options))
    for weight in model.parameters():  # large enough that attention is far from uniform
        torch.nn.init.normal_(weight, mean=1.0 if weight.dim() == 1 else 0.0, std=0.25)
    model.to(dtype).save_pretrained(name, max_shard_size=shard_size)
    folder = pathlib.Path(name)
    (folder / "generation_config.json").unlink()

    tokens = torch.randint(SIZES["vocab_size"], (1, max(LENGTHS)))
    logits = LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits[0]
    after = {n: [round(x, 6) for x in logits[n - 1].tolist()] for n in LENGTHS}
    (folder / "expected.json").write_text(json.dumps({"tokens": tokens[0].tolist(), "logits_after": after}) + "\n")
