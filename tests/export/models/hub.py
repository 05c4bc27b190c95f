"""Hugging Face's architectures as they are, in small configurations. None has a wrapper."""

import peft
import torch
import transformers as hf

WORDS = 50
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXT = SMALL | {"vocab_size": WORDS}
DECODER = TEXT | {"num_key_value_heads": 1, "attention_dropout": 0.1}
SEQ2SEQ = {
    "vocab_size": WORDS, "d_model": 16, "encoder_layers": 2, "decoder_layers": 2,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32, "dropout": 0.1, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip


def given(model, batches):
    """It has two groups and a schedule, as in most recipes."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1]},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0, "lr": 1e-4},
    ]
    optimizer = torch.optim.AdamW([group for group in groups if group["params"]], 3e-5)
    return model, optimizer, list(batches), hf.get_linear_schedule_with_warmup(optimizer, 2, 1000)


def texts(labels, words=(3, WORDS)):
    """The fourth has no padding, and the fifth has one row."""
    for lengths in ((8, 6), (4, 6, 5), (7, 3), (5, 5), (9,)):
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        tokens = torch.randint(*words, mask.shape) * mask
        encoded = {"input_ids": tokens, "attention_mask": mask, "labels": labels(tokens, mask)}
        yield hf.BatchEncoding(encoded)


def classes(tokens, mask):
    return torch.arange(len(tokens)) % 2


def next_words(tokens, mask):
    return tokens.masked_fill(mask == 0, -100)


def answers(tokens, mask):
    return next_words(tokens, mask)[:, 1:]


def images(size):
    for rows in (3, 2):
        yield {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.arange(rows) % 2}


def sounds(name, *shape):
    for rows, words in ((2, 3), (3, 2), (1, 4)):
        yield {name: torch.randn(rows, *shape), "labels": torch.randint(3, WORDS, (rows, words))}


def with_lora(model, checkpointing=None):
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    config = peft.LoraConfig("CAUSAL_LM", r=4, lora_dropout=0.1, target_modules="all-linear")
    return given(peft.get_peft_model(model, config), texts(next_words))


def bert():
    return given(hf.BertForSequenceClassification(hf.BertConfig(**TEXT)), texts(classes))


def llama():
    return given(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), texts(next_words))


def llama_with_lora():
    return with_lora(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)))


def llama_with_lora_and_checkpoints():
    return with_lora(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), "plain")


def qwen_with_lora():
    return with_lora(hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER)))


def qwen3_with_lora_and_reentrant_checkpoints():
    return with_lora(hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8)), "reentrant")


def mixtral():
    config = hf.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=True)
    return given(hf.MixtralForCausalLM(config), texts(next_words))


def t5():
    config = hf.T5Config(
        vocab_size=WORDS, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2,
        decoder_start_token_id=0,
    )  # fmt: skip
    return given(hf.T5ForConditionalGeneration(config), texts(answers))


def whisper():
    config = hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=8, max_source_positions=10)
    return given(hf.WhisperForConditionalGeneration(config), sounds("input_features", 8, 20))


def vit():
    config = hf.ViTConfig(**SMALL, image_size=16, patch_size=8, hidden_dropout_prob=0.1)
    return given(hf.ViTForImageClassification(config), images(16))


def wav2vec2(mask_time_prob=0.0):
    config = hf.Wav2Vec2Config(
        **TEXT, conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(8, 3), layerdrop=0.0,
        num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, mask_time_prob=mask_time_prob,
    )  # fmt: skip
    return given(hf.Wav2Vec2ForCTC(config), sounds("input_values", 200))


def wav2vec2_with_masks_from_numpy():
    return wav2vec2(mask_time_prob=0.05)


def pretrained_classifier(name):
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    return given(model, texts(classes, (1000, 2000)))


def minilm():
    return pretrained_classifier("sentence-transformers/all-MiniLM-L6-v2")


def distilbert():
    return pretrained_classifier("distilbert/distilbert-base-uncased")


def distilgpt2():
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return given(model, texts(next_words, (1000, 2000)))


def t5_small():
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    return given(model, texts(answers, (1000, 2000)))


def resnet():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model.classifier.insert(1, torch.nn.Dropout(0.1))
    return given(model, images(33))
