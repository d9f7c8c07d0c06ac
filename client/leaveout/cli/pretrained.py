"""A Hugging Face folder or hub name as a model to register. None of its own code is run."""

import copy
from typing import Any

from leaveout.export.tokenizer import text_config
from leaveout.wire.errors import InvalidArgument, first_line, listing
from leaveout.wire.extras import needs_extra
from leaveout.wire.tasks import NEXT_TOKEN

with needs_extra("text"):
    import peft
    import torch
    import transformers
    from transformers.utils import find_adapter_config_file

_KINDS = {
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForImageClassification": "AutoModelForImageClassification",
    "ForCausalLM": "AutoModelForCausalLM",
    "LMHeadModel": "AutoModelForCausalLM",
    "ForConditionalGeneration": "AutoModelForSeq2SeqLM",
}
_ADAPTER_KINDS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}
_NO_OTHER_SIZE = 7919
_SAFELY: dict[str, Any] = {"trust_remote_code": False}


def load(name: str) -> tuple[Any, dict[str, Any]]:
    """The model, and its loss and tokenizer or image processor as options of `register`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return _load(name)
    except InvalidArgument:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidArgument(f"{name!r} is no Hugging Face model that can be loaded: {first_line(error)}") from None


def _load(name: str) -> tuple[Any, dict[str, Any]]:
    adapter: Any = peft.PeftConfig.from_pretrained(name) if find_adapter_config_file(name) else None
    base = adapter.base_model_name_or_path if adapter else name
    config = transformers.AutoConfig.from_pretrained(base, **_SAFELY)
    made_as = (config.architectures or ["model"])[0]
    kind = _ADAPTER_KINDS.get(adapter.task_type) if adapter else None
    kind = kind or next((loader for ending, loader in _KINDS.items() if made_as.endswith(ending)), None)
    if kind is None or (kind.endswith("LM") and config.model_type == "xlnet"):  # which sees the tokens that follow
        raise InvalidArgument(
            f"{name!r} is a {made_as}, not a classifier or a causal language model; register it from Python"
        )
    if kind == "AutoModelForSeq2SeqLM" and not config.is_encoder_decoder:  # a decoder that can also read pictures
        kind = "AutoModelForCausalLM"
    loader = getattr(transformers, kind)
    if adapter and kind.endswith("Classification"):
        config = _with_adapters_labels(config, loader, name)
    model, report = loader.from_pretrained(
        base, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **_SAFELY
    )
    if adapter:
        model = peft.PeftModel.from_pretrained(model, name)
    trained = getattr(model.peft_config["default"], "modules_to_save", None) or () if adapter else ()
    unloaded = [*report["missing_keys"], *(x if isinstance(x, str) else x[0] for x in report["mismatched_keys"])]
    if untrained := [key for key in unloaded if not any(part in key for part in trained)]:
        raise InvalidArgument(f"{name!r} has no weights for {listing(sorted(untrained))}; pass the fine-tuned model")

    if kind.endswith("LM"):
        options: dict[str, Any] = {"loss": NEXT_TOKEN.loss}
    elif model.config.problem_type == "multi_label_classification":
        raise InvalidArgument(f"{name!r} has several labels for each row; register it from Python")
    else:
        options = {"loss": "mse" if model.config.num_labels == 1 else "cross_entropy"}
    own = name if not adapter or _has_own_preparation(name) else base
    if "Image" in kind:
        return model, options | {"images": transformers.AutoImageProcessor.from_pretrained(own, **_SAFELY)}
    if not _has_own_preparation(own):  # transformers would make up an empty tokenizer
        raise InvalidArgument(f"{own!r} has no tokenizer; save the model's own there with tokenizer.save_pretrained")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(own, **_SAFELY)
    if (settings := text_config(model.config)).pad_token_id is None:
        settings.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return model, options | {"tokenizer": tokenizer}


def _with_adapters_labels(config: Any, loader: Any, name: str) -> Any:
    """The config with the adapter's labels: from the config beside it, or else counted by its head's shape."""
    if transformers.utils.cached_file(name, "config.json", _raise_exceptions_for_missing_entries=False):
        return transformers.AutoConfig.from_pretrained(name, **_SAFELY)
    marked = copy.deepcopy(config)
    marked.num_labels = _NO_OTHER_SIZE
    with torch.device("meta"):
        parameters = loader.from_config(marked, **_SAFELY).named_parameters()
    heads = tuple(f".{key}" for key, parameter in parameters if parameter.shape[:1] == (_NO_OTHER_SIZE,))
    saved = (len(weight) for key, weight in peft.load_peft_weights(name, "cpu").items() if key.endswith(heads))
    if (count := next(saved, config.num_labels)) != config.num_labels:
        config.num_labels, config.problem_type = count, None
    return config


def _has_own_preparation(name: str) -> bool:
    files = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "preprocessor_config.json")
    return any(
        transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False) for file in files
    )
