"""Text is padded, and labels are tokenised, as the model's own tokenizer does it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from architectures import Custom
from leaveout import InvalidArgument
from leaveout.arguments import RegisterOptions
from leaveout.export.training_rows import for_module
from oracle import assert_close
from texts import VOCABULARY, WORDS, classifier, language_model, sentences, tokenizer

# The first chunk of 1,024 rows is narrower than the second.
TEXTS = sentences(1024, longest=3) + sentences(20, seed=1, longest=7)
LABELS, ASKED = torch.tensor(["good" in text for text in TEXTS]).long(), [0, 1, 1030]
SIZES = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
OPTIONS = {"curvature": "ekfac", "damping": 0.1}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(len(VOCABULARY), 3), nn.GRU(3, 2, batch_first=True)

    def forward(self, input_ids):
        return self.layer(self.table(input_ids))[0][:, -1] * 4


class IgnoringItsMask(Recurrent):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


def own_losses(module, tokens, labels):
    with torch.no_grad():
        outputs = module.eval()(tokens["input_ids"]) if type(module) is Recurrent else module.eval()(**tokens)
    return F.cross_entropy(getattr(outputs, "logits", outputs), labels, reduction="none")


def values(model, queries):
    return [top.value for top in model.influence(queries, top_k=1)]


@pytest.mark.parametrize(
    ("make", "side"), [(Recurrent, "left"), (IgnoringItsMask, "left"), (IgnoringItsMask, "right"), (classifier, "left")]
)
def test_rows_and_queries_have_the_models_own_loss(client, make, side):
    module, own = make(), tokenizer(padding_side=side)
    expected = own_losses(module, own(TEXTS, padding=True, return_tensors="pt"), LABELS)[ASKED]
    model = client.register("side", module, (TEXTS, LABELS), loss="cross_entropy", tokenizer=own, **OPTIONS)
    assert_close(model.leave_one_out(ASKED).loss, expected, 1e-5)
    assert_close(values(model, ([TEXTS[row] for row in ASKED], LABELS[ASKED])), expected, 1e-5)
    assert_close(values(model, (TEXTS[:1], LABELS[:1])), expected[:1], 1e-5)

    long = ["good tea " * 5], LABELS[:1]
    assert_close(values(model, long), own_losses(module, own(long[0], return_tensors="pt"), long[1]), 1e-5)
    with pytest.raises(InvalidArgument, match=r"query 1 has 12 tokens.* pass it on its own"):
        model.scores(["ok", *long[0]])


def test_a_bare_tokenizers_own_padding_and_truncation_are_kept():
    own = tokenizer().backend_tokenizer
    own.enable_padding(direction="left", length=6)
    own.enable_truncation(6, direction="left")
    rows = for_module(Recurrent(), (TEXTS, LABELS), RegisterOptions("cross_entropy", tokenizer=own)).rows
    assert rows.inputs["input_ids"][:].tolist() == [encoding.ids for encoding in own.encode_batch(TEXTS)]


def test_a_loaders_batches_are_joined_on_the_side_that_they_are_padded():
    own = tokenizer(padding_side="left")

    def collate(texts):
        tokens = dict(own(texts, padding=True, return_tensors="pt"))
        return tokens | {"labels": tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)}

    loader = torch.utils.data.DataLoader(TEXTS, 64, collate_fn=collate)
    rows, whole = for_module(language_model(), loader, RegisterOptions("causal_lm")).rows, collate(TEXTS)
    assert rows.inputs["input_ids"][:].tolist() == whole["input_ids"].tolist()
    assert rows.targets[:].tolist() == whole["labels"].tolist()


def llama(kind, **options):
    return kind(hf.LlamaConfig(vocab_size=len(VOCABULARY), initializer_range=0.5, **SIZES, **options))


@pytest.mark.parametrize(("make", "moved"), [(language_model, False), (lambda: llama(hf.LlamaForCausalLM), True)])
def test_padding_moves_to_the_right_only_where_that_changes_nothing(client, make, moved):
    module, own, texts = make().eval(), tokenizer(padding_side="left"), TEXTS[-20:]
    tokens = own(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        each = F.cross_entropy(module(**tokens).logits[:, :-1].mT, tokens["input_ids"][:, 1:], reduction="none")
    model = client.register("moved", module, texts, loss="causal_lm", tokenizer=own, **OPTIONS)
    assert_close(values(model, texts), (each * tokens["attention_mask"][:, :-1]).sum(1), 1e-5)
    assert for_module(module, texts, RegisterOptions("causal_lm", tokenizer=own)).preparation.text.pad_left != moved


def test_a_language_model_without_a_mask_has_no_loss_on_padding(client):
    module, texts = Custom(lambda m, x: m.table(x), table=nn.Embedding(len(VOCABULARY), len(VOCABULARY))), TEXTS[-20:]
    rows = [torch.tensor(ids) for ids in tokenizer()(texts)["input_ids"]]
    expected = [F.cross_entropy(module(ids[:-1]), ids[1:], reduction="sum").item() for ids in rows]
    model = client.register("bigrams", module, texts, loss="causal_lm", tokenizer=tokenizer(), **OPTIONS)
    assert_close(values(model, texts), expected, 1e-5)


def test_token_lists_to_a_decoder_that_classifies(client):
    module, lists = (
        llama(hf.LlamaForSequenceClassification, pad_token_id=1).eval(),
        tokenizer()(TEXTS[-9:])["input_ids"],
    )
    expected = [module(torch.tensor([ids]), labels=LABELS[:1]).loss.item() for ids in lists]
    rows = {"input_ids": lists}, LABELS[[0] * 9]
    assert_close(values(client.register("lists", module, rows, loss="cross_entropy", **OPTIONS), rows), expected, 1e-5)


PIECES = [(piece, -1.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS)]]


@pytest.mark.parametrize(
    ("kind", "tokenizer_kind", "languages", "max_length"),
    [
        (hf.MBartForConditionalGeneration, hf.MBartTokenizer, ("en_XX", "ro_RO"), None),
        (hf.M2M100ForConditionalGeneration, hf.NllbTokenizer, ("eng_Latn", "fra_Latn"), 5),
    ],
)
def test_labels_are_in_the_target_language(client, kind, tokenizer_kind, languages, max_length):
    pieces = PIECES + [(language, 0.0) for language in languages]
    numbered = {piece: number for number, (piece, _) in enumerate(pieces + [(x, 0) for x in "abcdeghiknorstvy"])}
    vocabulary = {"vocab": pieces} if tokenizer_kind is hf.MBartTokenizer else {"vocab": numbered, "merges": []}
    own = tokenizer_kind(**vocabulary, src_lang=languages[0], tgt_lang=languages[1])
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 2}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    module = kind(kind.config_class(vocab_size=len(own), d_model=4, init_std=0.5, **sizes)).eval()
    sources, targets, expected = TEXTS[-6:], TEXTS[-12:-6], []
    for source, target in zip(sources, targets, strict=True):
        row = own(source, text_target=target, max_length=max_length, truncation=bool(max_length), return_tensors="pt")
        assert own.convert_tokens_to_ids(languages[1]) in row["labels"]
        expected.append(module(**row).loss.item() * row["labels"].numel())
    options = {"loss": "causal_lm", "tokenizer": own, "max_length": max_length, **OPTIONS}
    model = client.register("translation", module, (sources, targets), **options)
    assert_close(values(model, (sources, targets)), expected, 1e-5)
    assert_close(model.leave_one_out().loss, np.array(expected), 1e-5)


def test_a_second_vocabulary_for_targets_is_refused(client):
    class TwoVocabularies(hf.PreTrainedTokenizerFast):
        def __call__(self, text=None, text_target=None):
            return super().__call__(text) if text else {"input_ids": [7]}

    own = TwoVocabularies(tokenizer_object=tokenizer().backend_tokenizer)
    with pytest.raises(InvalidArgument, match=r"other tokens for targets.*text_target"):
        client.register("two", language_model(), (TEXTS[:3], TEXTS[:3]), loss="seq2seq_lm", tokenizer=own)
