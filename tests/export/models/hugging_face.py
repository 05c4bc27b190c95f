"""Tiny Hugging Face models for test_pretrained.py, each with a way that its folder can go wrong."""

import peft
import torch
import transformers as hf
from torch import nn

SIZES = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2,
}  # fmt: skip
DECODER = SIZES | {"vocab_size": 40, "num_key_value_heads": 1}


def texts(labels=None):
    for length in (5, 7):
        tokens = torch.randint(3, 40, (2, length))
        yield {"input_ids": tokens, "labels": tokens.clone() if labels is None else labels}


def given(model, batches):
    return model.train(), torch.optim.AdamW(model.parameters()), list(batches)


def bert_base():
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=40, **SIZES))


def llama_base():
    return hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **DECODER))


def qwen_base():
    return hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER))


def bert():
    return given(bert_base(), texts(torch.arange(2)))


def llama_with_lora():
    return given(peft.get_peft_model(llama_base(), peft.LoraConfig(task_type="CAUSAL_LM")), texts())


def qwen_with_a_named_lora_and_a_head():
    config = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    model = peft.get_peft_model(qwen_base(), config, adapter_name="mine")
    model.add_adapter("unused", peft.LoraConfig(inference_mode=True))
    return given(model, texts())


def t5():
    """Four of its weights are tied."""
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=40, decoder_start_token_id=0, **sizes)
    return given(hf.T5ForConditionalGeneration(config), texts())


def whisper():
    config = hf.WhisperConfig(
        vocab_size=40, num_mel_bins=4, d_model=16, encoder_layers=1, decoder_layers=1,
        encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=24,
        decoder_ffn_dim=24, max_source_positions=6, max_target_positions=8, pad_token_id=0,
        bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=None,
    )  # fmt: skip
    batches = ({"input_features": torch.randn(2, 4, 12), "labels": b["labels"]} for b in texts())
    return given(hf.WhisperForConditionalGeneration(config), batches)


def vit():
    """Its checkpoints have other names."""
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES))
    return given(model, [{"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.arange(2)}])


def mixtral():
    """Its experts are one tensor, and many in a checkpoint."""
    return given(hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=2, **DECODER)), texts())


def nomic():
    """Its queries, keys and values are one tensor in a checkpoint."""
    model = hf.NomicBertForSequenceClassification(hf.NomicBertConfig(vocab_size=40, **SIZES))
    return given(model, texts(torch.arange(2)))


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.teacher = bert_base(), bert_base().requires_grad_(False)
        self.head = nn.Linear(2, 2)

    def forward(self, input_ids, labels):
        logits = self.head(self.inner(input_ids).logits) + self.teacher(input_ids).logits
        return nn.functional.cross_entropy(logits, labels)


def wrapper():
    return given(Wrapper(), texts(torch.arange(2)))


def bert_with_another_head():
    model = bert_base()
    model.classifier = nn.Sequential(model.classifier)
    return given(model, texts(torch.arange(2)))
