"""Small tokenizers of every kind, with awkward added tokens, and texts that are hard to cut."""

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers

WORDS = ["the", " a", " the", "'s", "'", " ", "\n", "\r\n", "\t", "1", "42", ".", "-", "_", "="]
WORDS += ["鱻", "。", "🦩", "e\u0301", "कि", "Ab", "\u00a0", "\x1c", "\ufb01", "<", "|>", "["]
CONTROL = [
    AddedToken("<|im_end|>", special=True, normalized=False),
    AddedToken("<|left|>", special=True, normalized=False, lstrip=True),
    AddedToken("<|right|>", special=True, normalized=False, rstrip=True),
    AddedToken("<|both|>", special=True, normalized=False, lstrip=True, rstrip=True),
    AddedToken("<|word|>", special=True, normalized=False, single_word=True),
    AddedToken("</s>", special=True, normalized=True),
    AddedToken("[A]", special=True, normalized=False),
    AddedToken("{b}", special=True, normalized=False),
]
# These overlap themselves, or the tokens above.
ORDINARY = [AddedToken(text, normalized=False) for text in ("==", "\t\t", "-[", "{b}.", "<tag>")]
TAGS = [token.content for token in CONTROL + ORDINARY] + ["\uff1c/s\uff1e"]  # NFKC makes it one
# Words, digits in threes, and punctuation with its newlines, as in recent vocabularies.
_SPLIT = r"(?i:'s)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
_SPLIT += r"|\s+(?!\S)|\s+"
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
# Each kind's model, normalizer and pre-tokenizer.
KINDS = {
    "byte-level": ("BPE", None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "split": (
        "BPE",
        normalizers.NFC(),
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_SPLIT), "isolated"), _BYTES]),
    ),
    "metaspace": ("BPE", None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "prepend": (
        "BPE",
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
    "unigram": (
        "Unigram",
        normalizers.Sequence(
            [normalizers.Nmt(), normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")]
        ),
        pre_tokenizers.Metaspace(prepend_scheme="always"),
    ),
    "wordpiece": ("WordPiece", normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
}


def mixed_text(rng, count, words=WORDS + TAGS):
    return "".join(rng.choice(words) * rng.choice([1] * 40 + [2, 2, 7, 101]) for _ in range(count))


def train(kind, rng):
    name, normalizer, pre_tokenizer = KINDS[kind]
    unknown = {"unk_token": "<unk>"}
    backend = tokenizers.Tokenizer(getattr(models, name)(**{} if name == "Unigram" else unknown))
    backend.normalizer = normalizer
    # SentencePiece learns its tokens within words, even where it then reads a text whole.
    reads_whole = kind in ("metaspace", "prepend")
    backend.pre_tokenizer = pre_tokenizers.Metaspace() if reads_whole else pre_tokenizer
    trainer = getattr(trainers, f"{name.replace('BPE', 'Bpe')}Trainer")(
        vocab_size=200,
        special_tokens=["<unk>"],
        show_progress=False,
        **unknown if name == "Unigram" else {},
    )
    backend.train_from_iterator([mixed_text(rng, 30, WORDS) for _ in range(20)], trainer)
    backend.pre_tokenizer = pre_tokenizer
    backend.add_special_tokens(CONTROL)
    backend.add_tokens(ORDINARY)
    return backend
