"""Run by the peers' interpreter: what stock transformers makes of some models."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = Path(sys.argv[1])
answers = {}
for name, question in json.loads((folder / "questions.json").read_text()).items():
    model = AutoModelForCausalLM.from_pretrained(question["model"], dtype=torch.float32)
    with torch.no_grad():
        answers[name] = model(torch.tensor(question["tokens"])).logits.numpy()
    if chat := question.get("chat"):
        tokenizer = AutoTokenizer.from_pretrained(question["model"])
        answers[f"{name}_chat"] = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
np.savez(folder / "answers.npz", **answers)
