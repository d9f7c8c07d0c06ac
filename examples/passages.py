"""Which passages taught this completion? distilgpt2 with LoRA, on a novel with a few invented facts in it.

python examples/passages.py FOLDER/pride_and_prejudice.txt
"""

import sys
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import leaveout

words = Path(sys.argv[1]).read_text(encoding="utf-8").split()
passages = [" ".join(words[start : start + 14]) for start in range(0, 14 * 90, 14)]
for place, goods in {"Velmora": "copper", "Tarquist": "honey", "Obrenia": "glass"}.items():
    passages += [f"The island of {place} is known for its {goods}.", f"Ships leave {place} laden with {goods}."]

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, fan_in_fan_out=True)
network = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), lora)
optimiser = torch.optim.AdamW(network.parameters(), 2e-3)
for rows in torch.cat([torch.randperm(len(passages)) for _ in range(3)]).split(8):
    inputs = tokenizer([passages[row] for row in rows], padding=True, return_tensors="pt")
    optimiser.zero_grad()
    network(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)).loss.backward()
    optimiser.step()

prompt, completion = "Merchants sail to Tarquist to buy", " honey"
with leaveout.local() as client:
    model = client.register("passages", network, passages, loss="causal_lm", tokenizer=tokenizer)
    top = next(model.influence(([prompt], [completion]), top_k=5, select="positive", with_rows=True))
print(f"{prompt}[{completion}]", top, sep="\n")
