"""Unmodified tokenizers, peft and DETR's loss, which call code that cannot take a batch."""

import pytest
import torch

import matchbox
from matchbox import MaskedBatch
from matchbox.testing import assert_matches_loop

hf = pytest.importorskip("transformers")


def test_a_tokenizer_decodes(make):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(30)}, unk_token="w0")
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))

    @matchbox.batch
    def spell(tokens):
        first = tokenizer.decode(tokens[0, 0])
        again = tokenizer(first, return_tensors="pt").input_ids
        return tokenizer.decode(tokens[0]).upper(), tokenizer.batch_decode(tokens), again

    assert_matches_loop(spell, make((3, 1, 6, 3), high=30))


def test_each_example_picks_an_adapter(make):
    peft = pytest.importorskip("peft")
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).double()
    config = peft.LoraConfig(target_modules=["0", "1"], init_lora_weights=False)
    model = peft.get_peft_model(layers, config, adapter_name="a")
    model.add_adapter("b", config)
    run = matchbox.batch(lambda x, name: model.eval()(x, adapter_names=[name]))
    names = matchbox.each(["a", "b", "__base__", "a"])
    assert_matches_loop(run, make((3, 1, 6, 2), 4), names, parameters=model.parameters())


def test_the_loss_of_detr(make):
    pytest.importorskip("scipy")
    from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

    config = hf.DetrConfig(num_labels=5, backbone_config=hf.ResNetConfig())

    @matchbox.batch
    def loss(logits, boxes, classes, targets):
        labels = [{"class_labels": classes[0], "boxes": targets[0].sigmoid()}]
        return ForObjectDetectionLoss(logits, labels, "cpu", boxes.sigmoid(), config)[:2]

    logits, boxes = (MaskedBatch.fromlist(torch.randn(4, 1, 6, width)) for width in (6, 4))
    counts = (2, 3, 1, 0)
    targets = make(counts, 4, dtype=torch.float32)
    assert_matches_loop(loss, logits, boxes, make(counts, high=5), targets)
