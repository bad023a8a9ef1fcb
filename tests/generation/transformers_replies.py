"""Run by the peers' interpreter: transformers' greedy reply to each prompt, alone."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

name, prompts, limit = json.load(sys.stdin)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
rows = [model.generate(torch.tensor([ids]), max_new_tokens=limit, do_sample=False)[0, len(ids) :] for ids in prompts]
print(json.dumps([row.tolist() for row in rows]))
