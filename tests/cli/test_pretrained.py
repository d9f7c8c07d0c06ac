"""Hugging Face folders of several kinds register from the command line, with the model's own loss."""

import json

import peft
import pytest
import torch
import transformers as hf
from click.testing import CliRunner

from leaveout.cli import main
from oracle import assert_close
from texts import VOCABULARY, WORDS, classifier, sentences, tokenizer

TEXTS = sentences(6)
SIZES = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}


def registered_losses(client, folder, labels=None):
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, labels or TEXTS, strict=True)]
    (train := folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["register", "folder", folder, "--train", train, "--text", "text", "--address", client.address]
    arguments += ["--curvature", "ekfac", "--damping", 0.1, *(["--label", "label"] if labels else [])]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert not result.exit_code, result.output
    return client.model("folder").leave_one_out().loss


def own_losses(module, own, labels):
    tokens = own(TEXTS, padding=True, return_tensors="pt")
    rows = ({name: x[row, None] for name, x in tokens.items()} for row in range(len(TEXTS)))
    return [module.eval()(**row, labels=torch.tensor([y])).loss.item() for row, y in zip(rows, labels, strict=True)]


@pytest.mark.parametrize(("labels", "with_head"), [([0.5, 1.5] * 3, False), ([0, 1, 2] * 2, True)])
def test_an_adapter_with_other_labels_than_its_base(client, tmp_path, labels, with_head):
    (classifier() if with_head else classifier().bert).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    base = hf.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", num_labels=3 if with_head else 1, ignore_mismatched_sizes=True
    )
    module = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=1, init_lora_weights=False))
    module.save_pretrained(tmp_path / "lora")
    assert_close(registered_losses(client, tmp_path / "lora", labels), own_losses(module, tokenizer(), labels), 1e-5)


def test_gemma_3_which_also_reads_pictures(client, tmp_path):
    text = {"vocab_size": len(VOCABULARY), "num_key_value_heads": 1, "head_dim": 2, "sliding_window": 3, **SIZES}
    vision = {"image_size": 4, "patch_size": 2, **SIZES}
    config = hf.Gemma3Config(text_config=text | {"initializer_range": 0.5}, vision_config=vision, mm_tokens_per_image=1)
    module, own = hf.Gemma3ForConditionalGeneration(config).eval(), tokenizer(padding_side="left")
    module.save_pretrained(tmp_path)
    own.save_pretrained(tmp_path)
    rows = [own(text, return_tensors="pt")["input_ids"] for text in TEXTS]
    expected = [module(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows]
    assert_close(registered_losses(client, tmp_path), expected, 1e-5)


def test_xlnet_which_pads_on_the_left_and_has_no_longest_row(client, tmp_path):
    own = hf.XLNetTokenizer([(piece, -1.0) for piece in ["<unk>", "▁", *(f"▁{word}" for word in WORDS)]])
    config = hf.XLNetConfig(vocab_size=len(own), d_model=4, n_layer=1, n_head=2, d_inner=4, initializer_range=0.5)
    config.pad_token_id = own.pad_token_id
    module, labels = hf.XLNetForSequenceClassification(config), [0, 1] * 3
    module.save_pretrained(tmp_path)
    own.save_pretrained(tmp_path)
    assert_close(registered_losses(client, tmp_path, labels), own_losses(module, own, labels), 1e-5)
