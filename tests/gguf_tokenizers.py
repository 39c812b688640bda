"""Small tokenizers with the settings of each family's real one, as transformers and the families' files have them."""

import functools
import json
import re
from pathlib import Path

import tokenizers
import trl
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter, generate_merges
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from loratrain.config import Data
from loratrain.prepare.examples import Encoder
from loratrain.prepare.hub import Repository
from loratrain.prepare.tokenizer import Tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
MARKS = "नमस्ते दुनिया สวัสดี"
RUNS = ["1 22 333 4444 1234567 3.14 x2y  42 ٣٤٥", "a  b   c\t\td \n\n\n e\r\n      f  "]
TEXTS = [
    "Crème brûlée, naïve façade; Straße, İstanbul, tiếng Việt",
    "日本語のテキスト、中文句子。한국어 Привет",
    MARKS,
    "🙂 👩‍👩‍👧 🇫🇷!",
    *RUNS,
    "def getHTTPName(x):\n    return x['k']+\"~\" # WE'LL, it's;\n//a/b\n\n",
]
UNSEEN = "Zürich 𝔘 龘 \x7f  987654 McDonald'S <b>\u00a0\u3000x"  # noqa: RUF001
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END|"
    r"NUMBER| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = CASED.replace("END", "").replace("NUMBER", r"\p{N}")
O200K = CASED.replace("END", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("NUMBER", r"\p{N}{1,3}")
CL100K = TikTokenConverter().pattern
UNMERGED = "Ġunmerged"  # a token to which no merge leads
WORDS = " the cat sees a dog runs red house user assistant system model"


def split_by(pattern, behavior="isolated", invert=False):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), behavior, invert), bytes_only])


@functools.cache
def byte_level_merges():
    """Learnt with no splitting, so they reach across every family's word boundaries: a wrong rule shows."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=620, initial_alphabet=alphabet, max_token_length=10, show_progress=False
    )
    pairs = ["34", "12", "tH", "'L", "t'", "  4", "\n/", "नम", "मस", "स्"] * 9
    tokenizer.train_from_iterator([*TEXTS, *pairs, *[f" {word}" for word in WORDS.split()] * 9], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def byte_level(pre_tokenizer, ignore_merges=False, normalizer=None, unmerged=False):
    vocab, merges = byte_level_merges()
    vocab = vocab | {UNMERGED: len(vocab)} if unmerged else vocab
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@functools.cache
def pieces():
    """In the order in which SentencePiece would score them."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=260, max_token_length=8, show_progress=False)
    tokenizer.train_from_iterator([" ".join(" ".join(TEXTS).split()), *[WORDS] * 9], trainer)
    return sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)


def sentencepiece(normalizer=None, pre_tokenizer=None, runs=()):
    """With merges as transformers derives them from a tokenizer.model. `runs` are user-defined pieces."""
    scores = {piece: -float(rank + 1) for rank, piece in enumerate(pieces())}
    scores |= dict.fromkeys(["▁▁", "▁▁▁", "▁▁▁▁"], -1e9) | dict.fromkeys(runs, 0.0)
    order = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(scores)]
    vocab = {piece: id for id, piece in enumerate(order)}
    model = tokenizers.models.BPE(vocab, generate_merges(vocab, scores), unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    return tokenizer


def llama2():
    return sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))


def phi3():
    tokenizer = llama2()
    stripping = ["</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens([AddedToken(token, rstrip=True, normalized=False) for token in stripping])
    return tokenizer


def gemma():
    runs = ["\n", "\n\n", "\n\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "\t", "\t\t"]
    return sentencepiece(normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous"), runs)


WHOLE_WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
KINDS = {
    "gpt2": lambda: byte_level(WHOLE_WORDS),
    "smollm2": lambda: byte_level(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), WHOLE_WORDS])),
    "llama3": lambda: byte_level(split_by(CL100K), ignore_merges=True, unmerged=True),
    "olmo3": lambda: byte_level(split_by(CL100K, "removed", invert=True), unmerged=True),
    "qwen2": lambda: byte_level(split_by(tokenization_qwen2.PRETOKENIZE_REGEX), normalizer=normalizers.NFC()),
    "qwen3_5": lambda: byte_level(split_by(tokenization_qwen3_5.PRETOKENIZE_REGEX), normalizer=normalizers.NFC()),
    "tekken": lambda: byte_level(split_by(TEKKEN), ignore_merges=True, unmerged=True),
    "o200k": lambda: byte_level(split_by(O200K), ignore_merges=True),
    "llama2": llama2,
    "mistral": lambda: sentencepiece(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "phi3": phi3,
    "gemma": gemma,
}
CONTROL = re.compile(r'<\|[a-z_"]+\|>|<\|[a-z_]+>|<[a-z_]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]')


def save_tokenizer(folder, tokenizer, template=None, bos=None, stops=("</s>",)):
    """`template` is Jinja, or the name of one that TRL ships. `bos` goes before plain text. The first stop is EOS."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    source = template if "{" in (template or "{") else (TEMPLATES / f"{template}.jinja").read_text()
    special = [*([bos] if bos else []), *stops, *sorted(set(CONTROL.findall(source or "")))]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in special if token not in known])
    if bos:
        opening = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=opening)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos, "eos_token": stops[0]}))
    ids = [tokenizer.token_to_id(stop) for stop in stops]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    if source:
        (folder / "chat_template.jinja").write_text(source)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 8192}))
    return folder


def encoder_of(name, tokens=(), **data):
    tokenizer = Tokenizer(Repository(str(name), "--model.name"))
    tokenizer.add(list(tokens))
    return Encoder(tokenizer, Data(**data))
