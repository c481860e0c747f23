"""Hugging Face models with random weights, which need no download."""

import numpy as np
import torch
import transformers

torch.set_num_threads(1)  # or the tests' processes spin on each other's cores

_SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def documents(count):
    """Each opens with its number."""
    random = np.random.default_rng(0)
    return [[number, *random.integers(1, 50, random.integers(1, 12)).tolist()] for number in range(count)]


def language_model(kind, attention="sdpa"):
    torch.manual_seed(0)
    own = {"intermediate_size": 32} if kind == "llama" else {"bos_token_id": 1, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.5, **_SIZES, **own)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def classifier(classes):
    torch.manual_seed(0)
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        intermediate_size=32, num_labels=classes, initializer_range=0.5, **_SIZES, **dropouts
    )
    return transformers.BertForSequenceClassification(config)


def arguments(folder, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "logging_strategy": "no"}
    return transformers.TrainingArguments(str(folder), **quiet, **options)


def save_chat_model(folder):
    import tokenizers

    words = "? user assistant end what is plus one it".split() + list(map(str, range(41)))  # noqa: SIM905
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for turn in messages %}{{ turn.role }} {{ turn.content }} end {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template).save_pretrained(
        folder
    )
    language_model("llama").save_pretrained(folder)
