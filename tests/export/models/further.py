"""These architectures were chosen after export was written, to be unlike those that it had met."""

import torch
import transformers as hf

from tests.export.models import hub
from tests.export.models.hub import DECODER, SEQ2SEQ, SMALL, TEXT, WORDS, given, images, texts

_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def bart():
    return given(hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)), texts(hub.answers))


def bloom():
    config = hf.BloomConfig(vocab_size=WORDS, hidden_size=16, n_layer=2, n_head=2)
    return given(hf.BloomForCausalLM(config), texts(hub.next_words))


def clip():
    config = hf.CLIPConfig(
        text_config=TEXT | _TOKENS,
        vision_config=SMALL | {"image_size": 16, "patch_size": 8},
        projection_dim=8,
    )
    batches = (
        {
            "input_ids": text["input_ids"],
            "attention_mask": text["attention_mask"],
            "pixel_values": torch.randn(len(text["labels"]), 3, 16, 16),
            "return_loss": True,
        }
        for text in texts(hub.classes)
    )
    return given(hf.CLIPModel(config), batches)


def convnext_v2():
    config = hf.ConvNextV2Config(
        num_stages=2, hidden_sizes=[8, 16], depths=[1, 2], drop_path_rate=0.2
    )
    return given(hf.ConvNextV2ForImageClassification(config), images(16))


def deberta_v2():
    config = hf.DebertaV2Config(
        **TEXT, relative_attention=True, position_buckets=4, pos_att_type=["p2c", "c2p"],
        pooler_hidden_size=16,
    )  # fmt: skip
    return given(hf.DebertaV2ForSequenceClassification(config), texts(hub.classes))


def gemma2():
    config = hf.Gemma2Config(**DECODER, head_dim=8, sliding_window=4)
    return given(hf.Gemma2ForCausalLM(config), texts(hub.next_words))


def mamba():
    config = hf.MambaConfig(vocab_size=WORDS, hidden_size=16, num_hidden_layers=2, state_size=4)
    return given(hf.MambaForCausalLM(config), texts(hub.next_words))


def modernbert():
    config = hf.ModernBertConfig(
        **TEXT, **_TOKENS, cls_token_id=1, sep_token_id=2, local_attention=4, mlp_dropout=0.1
    )
    return given(hf.ModernBertForMaskedLM(config), texts(hub.next_words))


def segformer():
    config = hf.SegformerConfig(
        num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16],
        patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
        decoder_hidden_size=8, num_labels=3,
    )  # fmt: skip
    batches = (
        {
            "pixel_values": torch.randn(rows, 3, 16, size),
            "labels": torch.randint(3, (rows, 16, size)),
        }
        for rows, size in ((2, 16), (3, 24))
    )
    return given(hf.SegformerForSemanticSegmentation(config), batches)


def swin():
    config = hf.SwinConfig(
        image_size=16, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4
    )
    return given(hf.SwinForImageClassification(config), images(16))
