"""Well-known models in their real shapes, built from configs, with made-up rows. Nothing is downloaded."""

import torch
from torch import nn

from cases.case import Case, forward, part
from timing import timed

QUERIES = 40
_ROWS_A_TOPIC = 16  # so that a query has related rows, as real ones do


def _resnet18(small: bool) -> nn.Module:
    import transformers

    widths = [4, 4] if small else [64, 128, 256, 512]
    shape = {"embedding_size": widths[0], "hidden_sizes": widths, "depths": [1 if small else 2] * len(widths)}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=10 if small else 1000, **shape)
    return transformers.ResNetForImageClassification(config)


def _bert(small: bool) -> nn.Module:
    import transformers

    tiny = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.BertConfig(**tiny, num_attention_heads=2) if small else transformers.BertConfig()
    return transformers.BertForSequenceClassification(config)


def _gpt2(small: bool) -> nn.Module:
    import transformers

    tiny = {"vocab_size": 64, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **(tiny if small else {})))


def _llama(small: bool) -> nn.Module:
    """Llama 3.2 1B, frozen in bf16, with float32 adapters on its attention."""
    import peft
    import transformers

    words, width, layers, heads = (64, 16, 1, 4) if small else (128_256, 2048, 16, 32)
    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    adapters = peft.LoraConfig(r=2 if small else 16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), adapters)


# The module, its loss, the scored layers, the rows, and a batch for training and for the peers.
MODELS = {
    "resnet18": (_resnet18, "cross_entropy", "*", 1024, 128),
    "bert-base": (_bert, "cross_entropy", "*", 1024, 128),
    "gpt2": (_gpt2, "causal_lm", "transformer.h.*", 1024, 64),
    "llama-1b": (_llama, "causal_lm", "*.lora_[AB].*", 256, 32),
}


def untrained(name: str, small: bool, device: str, rows: int | None = None) -> Case:
    """The module is on the device, and the rows are on the CPU."""
    make, loss, scored, usual_rows, batch = MODELS[name]
    rows = rows or (32 if small else usual_rows)
    torch.manual_seed(0)
    with torch.device(device):
        module = make(small).eval()
    count = -(-rows // _ROWS_A_TOPIC)
    topics = torch.randint(count, (rows + QUERIES,))
    if module.main_input_name == "pixel_values":
        shape = (3, 16, 16) if small else (3, 224, 224)
        x = torch.randn(count, *shape)[topics] + torch.randn(len(topics), *shape)
    else:
        words = torch.randint(module.config.vocab_size, (count, 32))
        x = words[topics].gather(1, torch.randint(32, (len(topics), 8 if small else 128)))
    every = x, x if loss == "causal_lm" else topics % module.config.num_labels
    train, queries = part(every, slice(rows)), part(every, slice(rows, None))
    return Case(name, module, loss, None, train, queries, scored=scored, large=True, device=device, batch=batch)


def train(case: Case) -> float:
    """Trains for three passes, in bf16 on a GPU. Gives the fastest one's seconds, and leaves the module on the CPU."""
    x, y = (each.to(case.device) for each in case.train)
    optimizer = torch.optim.AdamW([p for p in case.module.parameters() if p.requires_grad], 1e-4, fused=True)

    def one_pass() -> None:
        for inputs, targets in zip(x.split(case.batch), y.split(case.batch), strict=True):
            with torch.autocast(case.device, torch.bfloat16, enabled=case.device == "cuda"):
                loss = case.losses(forward(case.module, inputs), targets).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    case.module.train()
    seconds = min(timed(one_pass)[0] for _ in range(3))
    case.module.eval().cpu()
    return seconds
