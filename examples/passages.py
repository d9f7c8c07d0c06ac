"""Which passage taught each fact? A LoRA adapter on a bf16 language model, tuned on a novel with invented facts in it.

python examples/passages.py FOLDER/pride_and_prejudice.txt
"""

import sys
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import leaveout

BASE, PASSAGES, WORDS, EPOCHS = "distilbert/distilgpt2", 76, 14, 8
FACTS = {"Velmora": "copper", "Tarquist": "honey", "Obrenia": "glass", "Zundara": "pepper"}

words = Path(sys.argv[1]).read_text(encoding="utf-8").split()
passages = [" ".join(words[start : start + WORDS]) for start in range(0, WORDS * PASSAGES, WORDS)]
taught = [f"The island of {place} is known for exporting {goods}." for place, goods in FACTS.items()]
for number, fact in enumerate(taught):
    passages.insert(10 + 20 * number, fact)

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16).to(device)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, fan_in_fan_out=True)
network = peft.get_peft_model(base, lora)  # the adapter is float32

# Most CPUs multiply bf16 very slowly, so there the frozen weights are widened for training, which changes no value.
if device == "cpu":
    network.float()
optimiser = torch.optim.AdamW(network.parameters(), 2e-3)
for rows in torch.cat([torch.randperm(len(passages)) for _ in range(EPOCHS)]).split(10):
    inputs = tokenizer([passages[row] for row in rows], padding=True, return_tensors="pt").to(device)
    optimiser.zero_grad()
    network(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)).loss.backward()
    optimiser.step()
for weight in network.parameters():
    if not weight.requires_grad:
        weight.data = weight.data.bfloat16()

# Each question is worded unlike its passage, and only the answer's loss counts.
prompts, answers = [f"{place} is famous for exporting" for place in FACTS], [f" {goods}" for goods in FACTS.values()]
with leaveout.local() as client:
    model = client.register("passages", network, passages, loss="causal_lm", tokenizer=tokenizer)
    tops = list(model.influence((prompts, answers), top_k=3, select="positive", with_rows=True))
for prompt, answer, top in zip(prompts, answers, tops, strict=True):
    print(f"{prompt}[{answer}]", top, "", sep="\n")
found = sum(passages[top.rows[0]] == fact for top, fact in zip(tops, taught, strict=True))
print(f"The passage that taught the fact came first for {found} of {len(FACTS)}, among {len(passages)} passages.")
