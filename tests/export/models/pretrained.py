"""Pretrained models, loaded by name, each with two groups, masks or dropout, and a schedule."""

import torch
import transformers
from torch import nn


class Loss(nn.Module):
    def __init__(self, pretrained, *names, **constants):
        super().__init__()
        self.pretrained, self.names, self.constants = pretrained.train(), names, constants

    def forward(self, *batch):
        return self.pretrained(**dict(zip(self.names, batch, strict=True)), **self.constants).loss


def given(model, batches):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 1e-4}]
    optimizer = torch.optim.AdamW(groups, 3e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 1000)
    return model, optimizer, batches, schedule


def texts(lengths=(8, 6, 7)):
    for length in lengths:
        mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
        yield torch.randint(1000, 2000, (2, length)), mask


def classifier(name):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    batches = [(tokens, mask, torch.tensor([0, 1])) for tokens, mask in texts()]
    return given(Loss(model, "input_ids", "attention_mask", "labels"), batches)


def minilm():
    return classifier("sentence-transformers/all-MiniLM-L6-v2")


def distilbert():
    return classifier("distilbert/distilbert-base-uncased")


def language_model(model):
    batches = [(tokens, mask, tokens.masked_fill(mask == 0, -100)) for tokens, mask in texts()]
    return given(Loss(model, "input_ids", "attention_mask", "labels", use_cache=False), batches)


def distilgpt2():
    return language_model(
        transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    )


def t5():
    return language_model(transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"))


def llama():
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, attention_dropout=0.1,
    )  # fmt: skip
    return language_model(transformers.LlamaForCausalLM(config))


def images(model, size):
    batches = [(torch.randn(rows, 3, size, size), torch.arange(rows)) for rows in (3, 2)]
    return given(Loss(model, "pixel_values", "labels"), batches)


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model.classifier.insert(1, nn.Dropout(0.1))
    return images(model, 33)


def vit():
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64,
        image_size=32, patch_size=8, num_labels=3, hidden_dropout_prob=0.1,
    )  # fmt: skip
    return images(transformers.ViTForImageClassification(config), 32)
