"""A tiny tokenizer and tiny Hugging Face models, made without any download."""

import numpy as np
import tokenizers
import transformers as hf

WORDS = ["good", "bad", "tea", "cake", "is", "the", "very", "not", "stale", "fresh", "and", "ok"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "<user>", "<assistant>"]
VOCABULARY = {word: number for number, word in enumerate(SPECIAL + WORDS)}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def tokenizer(single="[CLS] $A [SEP]", **options):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single, "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    tokens = {"pad_token": "[PAD]", "unk_token": "[UNK]", "eos_token": "[SEP]"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **tokens, **options)


def sentences(count, seed=0, longest=6):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(1, longest + 1))) for _ in range(count)]


def moods(texts):
    return ["glad" if "good" in text or "fresh" in text else "sad" for text in texts]


def classifier(longest=16):
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.BertConfig(
        vocab_size=len(VOCABULARY),
        max_position_embeddings=longest,
        initializer_range=0.5,
        id2label={0: "sad", 1: "glad"},
        **sizes,
    )
    return hf.BertForSequenceClassification(config)


def language_model():
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.5}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(VOCABULARY), bos_token_id=2, eos_token_id=3, **sizes))
