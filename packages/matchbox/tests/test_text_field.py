"""`MaskedBatchField`, alone and inside torchtext."""

import pickle

import pytest
import torch

from matchbox.data import MaskedBatchField

LINES = ["The cat sat\n", "", "the dog sat on the cat", "A dog"]


def built(vocabulary=None, **options):
    field = MaskedBatchField(**options)
    examples = [field.preprocess(line) for line in LINES]
    field.build_vocab(examples, **(vocabulary or {}))
    return field, examples


def lists(batch):
    return [x[0].tolist() for x in batch.examples()]


def test_text():
    field, examples = built({"max_size": 3}, lower=True, init_token="<", eos_token=">")
    field = pickle.loads(pickle.dumps(field))
    assert list(field.vocab) == ["<unk>", "<pad>", "<", ">", "the", "cat", "dog"]
    assert (len(field.vocab), field.vocab["cat"], field.vocab.freqs["sat"]) == (7, 5, 2)
    batch = field.process(examples, -1, True)
    assert lists(batch) == [[2, 4, 5, 0, 3], [2, 3], [2, 4, 6, 0, 0, 4, 5, 3], [2, 0, 6, 3]]
    assert (batch.dtype, field.process(examples[:1]).dims) == (torch.int64, (True,))
    assert field.process(examples, device="meta").is_meta


def test_labels_and_numbers():
    label = MaskedBatchField(sequential=False, batch_first=False, unk_token=None)
    label.build_vocab(["no", "yes", "yes"])
    batch = label.process(["no", "yes"])
    assert (lists(batch), batch.dims) == ([1, 0], ())
    with pytest.raises(KeyError, match="no unk_token"):
        label.process(["maybe"])
    score = MaskedBatchField(sequential=False, use_vocab=False, dtype=torch.float32)
    assert lists(score.process(["0.5", 2])) == [0.5, 2]
    assert lists(score.process([[1, 2], [3, 4]])) == [[1, 2], [3, 4]]
    ids = MaskedBatchField(use_vocab=False, postprocessing=lambda rows, _: [r[1:] for r in rows])
    assert lists(ids.process([ids.preprocess("7 8 9"), [4]])) == [[8, 9], []]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: MaskedBatchField(fix_length=3), "no fix_length"),
        (lambda: MaskedBatchField(batch_first=False), "batch_first=True"),
        (lambda: MaskedBatchField(tokenize="spacy"), "get_tokenizer"),
        (lambda: MaskedBatchField().process([["a"]]), "build_vocab"),
        (lambda: MaskedBatchField().build_vocab(LINES), "preprocess"),
        (lambda: built({"max_size": -1}), "negative"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


@pytest.mark.parametrize(
    ("options", "vocabulary"),
    [
        ({}, {}),
        ({"lower": True, "eos_token": "."}, {"min_freq": 2}),
        ({"tokenize": list, "stop_words": "t "}, {"max_size": 4, "specials": ["a", "?"]}),
        ({"preprocessing": lambda words: words[::-1], "init_token": "^", "pad_token": "_"}, {}),
    ],
)
def test_torchtext_gives_the_same_ids(options, vocabulary):
    data = pytest.importorskip("torchtext.data")
    ours = MaskedBatchField(batch_first=True, **options)
    theirs = data.Field(batch_first=True, include_lengths=True, **options)
    label = MaskedBatchField(sequential=False, use_vocab=False, is_target=True)
    fields = [("ours", ours), ("theirs", theirs), ("label", label)]
    rows = [data.Example.fromlist([line, line, str(i)], fields) for i, line in enumerate(LINES)]
    dataset = data.Dataset(rows, fields)
    for field in (ours, theirs):
        field.build_vocab(dataset, **vocabulary)
    assert ours.vocab.itos == theirs.vocab.itos
    labels = []
    for batch in data.BucketIterator(dataset, 3, sort_key=lambda row: len(row.ours)):
        assert lists(batch.ours) == [ids[:n].tolist() for ids, n in zip(*batch.theirs, strict=True)]
        assert batch.target_fields == ["label"] and "ours" in str(batch)
        labels += lists(batch.label)
    assert sorted(labels) == [0, 1, 2, 3]


def test_torchtexts_vocabulary_can_stand_in():
    field, examples = built()
    expected = lists(field.process([*examples, ["new"]]))
    field.vocab_cls = pytest.importorskip("torchtext.vocab").Vocab
    field.build_vocab(examples, vectors=None)
    assert lists(field.process([*examples, ["new"]])) == expected
