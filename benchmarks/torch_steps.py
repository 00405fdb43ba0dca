"""Trains a transformers model on one random batch, with the work of our step. `peer.pytorch` starts it."""

import json
import sys

import torch
import transformers

job = json.loads(sys.argv[1])
device = "cuda" if job["gpu"] else "cpu"
config = transformers.AutoConfig.for_model(**job["model"] | {"use_cache": False})
model = (
    transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, job["weight_dtype"])).to(device).train()
)
if job["quantization"]:
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model, module_filter_fn=lambda module, name: name.endswith("_proj"))
teacher = None
if "teacher" in job:
    settings = transformers.AutoConfig.for_model(**job["teacher"] | {"use_cache": False})
    teacher = transformers.AutoModelForCausalLM.from_config(settings, dtype=getattr(torch, job["dtype"]))
    teacher = teacher.to(device).eval().requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
shape = int(job["per_device_batch_size"]), job["max_target_length"] + 1
tokens = torch.randint(config.vocab_size, shape, device=device)


def objective(tokens):
    with torch.autocast(device, torch.bfloat16, enabled=job["dtype"] == "bfloat16"):
        logits = model(tokens[:, :-1]).logits.flatten(0, 1).float()
    entropy = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
    if teacher is None:
        return entropy
    alpha, temperature = job["distill_alpha"], job["distill_temperature"]
    with torch.no_grad():
        theirs = (teacher(tokens[:, :-1]).logits.flatten(0, 1).float() / temperature).log_softmax(-1)
    ours = (logits / temperature).log_softmax(-1)
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    return (1 - alpha) * entropy + alpha * temperature**2 * divergence


forward = torch.compile(objective) if job["compiled"] else objective
for step in range(job["steps"]):
    for _ in range(job["gradient_accumulation_steps"]):
        loss = forward(tokens)
        (loss / job["gradient_accumulation_steps"]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    norm = torch.nn.utils.get_total_norm(model.parameters())
    print(f"completed step: {step}, loss: {loss.item():.3f}, param_norm: {norm.item():.3f}")
