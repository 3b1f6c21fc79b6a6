"""Text to batches of token ids, with the interface of torchtext's retired `Field`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packed import PackedBatch
from matchbox.values.layout import Layout


class _Ids(dict[Any, int]):
    unknown: int | None = None

    def __missing__(self, token: Any) -> int:
        if self.unknown is None:
            raise KeyError(f"{token!r} is not in the vocabulary, and the field has no unk_token.")
        return self.unknown


class Vocab:
    """Numbers the `specials`, then the other tokens by falling count, with ties in sorted order.

    `itos` lists the tokens, `stoi` maps them to their ids, and `freqs` holds the counts.
    """

    def __init__(
        self,
        counter: Counter[Any],
        max_size: int | None = None,
        min_freq: int = 1,
        specials: Sequence[Any] = (),
    ) -> None:
        if max_size is not None and max_size < 0:
            raise ValueError(f"max_size must not be negative, but is {max_size}.")
        common = [token for token, n in counter.items() if n >= min_freq and token not in specials]
        common.sort(key=lambda token: (-counter[token], token))
        self.freqs = counter
        self.itos = [*specials, *common[:max_size]]
        self.stoi = _Ids((token, index) for index, token in enumerate(self.itos))

    def __len__(self) -> int:
        return len(self.itos)

    def __getitem__(self, token: Any) -> int:
        return self.stoi[token]

    def __iter__(self) -> Any:
        return iter(self.itos)


class MaskedBatchField:
    """Turns a column of a text dataset into `MaskedBatch`es, alone or inside torchtext 0.6.

    The arguments are those of torchtext's `Field`, without the ones about padding. `pad_token`
    only keeps its id, so that ids agree with torchtext's. For pretrained vectors, set
    `vocab_cls` to torchtext's `Vocab`.

    >>> field = MaskedBatchField(batch_first=True, lower=True)
    >>> lines = [field.preprocess(line) for line in ("To be", "be")]
    >>> field.build_vocab(lines)
    >>> field.process(lines).examples()
    [tensor([[3, 2]]), tensor([[2]])]
    """

    vocab_cls: Callable[..., Any] = Vocab
    vocab: Any

    def __init__(
        self,
        sequential: bool = True,
        use_vocab: bool = True,
        init_token: Any = None,
        eos_token: Any = None,
        fix_length: None = None,
        dtype: torch.dtype = torch.int64,
        preprocessing: Callable[[Any], Any] | None = None,
        postprocessing: Callable[[list[Any], Any], Any] | None = None,
        lower: bool = False,
        tokenize: Callable[[str], Iterable[Any]] | None = None,
        *,
        batch_first: bool = True,
        pad_token: Any = "<pad>",
        unk_token: Any = "<unk>",
        stop_words: Iterable[Any] | None = None,
        is_target: bool = False,
    ) -> None:
        if fix_length is not None:
            raise ValueError("A batch needs no fix_length. To truncate, use preprocessing=.")
        if sequential and not batch_first:
            raise ValueError("Examples have a leading dimension of 1, so pass batch_first=True.")
        if tokenize is not None and not callable(tokenize):
            raise TypeError(
                f"tokenize must be a function, such as torchtext.data.get_tokenizer({tokenize!r})."
            )
        self.sequential, self.use_vocab, self.dtype = sequential, use_vocab, dtype
        self.init_token, self.eos_token, self.unk_token = init_token, eos_token, unk_token
        self.pad_token = pad_token if sequential else None
        self.preprocessing, self.postprocessing = preprocessing, postprocessing
        self.lower, self.tokenize = lower, tokenize or str.split
        self.stop_words = set(stop_words or ())
        self.batch_first, self.is_target = batch_first, is_target

    def preprocess(self, x: Any) -> Any:
        """Turn one example's text into a list of tokens.

        The steps are `tokenize`, `lower`, `stop_words` and `preprocessing`, in that order.
        """
        if self.sequential:
            x = list(self.tokenize(x.rstrip("\n")) if isinstance(x, str) else x)
        if self.lower:
            x = [token.lower() for token in x] if self.sequential else x.lower()
        if self.sequential and self.use_vocab:
            x = [token for token in x if token not in self.stop_words]
        return x if self.preprocessing is None else self.preprocessing(x)

    def build_vocab(self, *sources: Any, specials: Iterable[Any] = (), **options: Any) -> None:
        """Set `vocab` from iterables of preprocessed examples, or from torchtext datasets.

        The options are `max_size`, which does not count special tokens, and `min_freq`.
        """
        counter: Counter[Any] = Counter()
        for source in sources:
            columns = [source]
            if isinstance(fields := getattr(source, "fields", None), dict):
                columns = [getattr(source, name) for name, own in fields.items() if own is self]
            for column in columns:
                for example in column:
                    counter.update(self._tokens(example))
        reserved = (self.unk_token, self.pad_token, self.init_token, self.eos_token, *specials)
        specials = [token for token in dict.fromkeys(reserved) if token is not None]
        self.vocab = self.vocab_cls(counter, specials=specials, **options)
        if isinstance(self.vocab, Vocab):
            self.vocab.stoi.unknown = self.vocab.stoi.get(self.unk_token)

    def process(self, batch: Iterable[Any], device: Any = None, train: bool = True) -> MaskedBatch:
        """Turn a list of preprocessed examples into a batch.

        Each example has the shape `(1, length)`, or `(1,)` if the field is not sequential. For
        older programs, `device=-1` means the CPU, and `train` is accepted and ignored.
        """
        if self.use_vocab and not hasattr(self, "vocab"):
            raise ValueError("The field has no vocabulary yet. Call build_vocab() first.")
        ends = (self.init_token, self.eos_token) if self.sequential else (None, None)
        start, end = ([] if token is None else [token] for token in ends)
        rows = [[*map(self._number, (*start, *self._tokens(x), *end))] for x in batch]
        examples = rows if self.sequential else [value for (value,) in rows]
        if self.postprocessing is not None:
            examples = self.postprocessing(examples, self.vocab if self.use_vocab else None)
        rows = examples if self.sequential else [[value] for value in examples]
        flat = [value for row in rows for value in row]
        values = torch.tensor(flat, dtype=self.dtype, device="cpu" if device == -1 else device)
        packed = PackedBatch(values, lengths=[len(row) for row in rows])
        return packed if self.sequential else wrap(packed._rows, Layout.of(packed._lanes))

    def _tokens(self, example: Any) -> Any:
        if not self.sequential:
            return [example]
        if isinstance(example, str):
            raise TypeError(
                f"Expected tokens, but got the text {example!r}. Call preprocess() on it."
            )
        return example

    def _number(self, token: Any) -> Any:
        if self.use_vocab:
            return self.vocab.stoi[token]
        if isinstance(token, str):
            return float(token) if self.dtype.is_floating_point else int(token)
        return token
