"""Which of llama.cpp's tokenizers does what a tokenizer.json describes.

A GGUF file holds no splitting rule, only the name of one that llama.cpp has built in. A wrong name loads, and gives
other tokens. So the name comes from the rule itself, and a rule that is not listed here is refused.
"""

from dataclasses import dataclass
from typing import Any

Step = dict[str, Any]  # a normalizer or a pre-tokenizer, as tokenizer.json has it
SPACE = "▁"  # as SentencePiece writes it

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEADER = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"

DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CL100K = "|".join([CONTRACTIONS, LEADER + r"\p{L}+", r"\p{N}{1,3}", SIGNS + r"[\r\n]*", BLANKS])
QWEN2 = "|".join([CONTRACTIONS, LEADER + r"\p{L}+", DIGIT, SIGNS + r"[\r\n]*", BLANKS])
QWEN35 = "|".join([CONTRACTIONS, LEADER + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", BLANKS])
CASED_WORDS = [f"{LEADER}{UPPER}*{LOWER}+", f"{LEADER}{UPPER}+{LOWER}*"]
TEKKEN = "|".join([*CASED_WORDS, DIGIT, SIGNS + r"[\r\n/]*", BLANKS])
O200K = "|".join([*(f"{word}{CONTRACTIONS}?" for word in CASED_WORDS), r"\p{N}{1,3}", SIGNS + r"[\r\n/]*", BLANKS])


@dataclass(frozen=True)
class Kind:
    pre: str  # llama.cpp's name
    patterns: tuple[str, ...] = ()  # that split the text into words, one after the other
    ignore_merges: bool = False  # a word that is a token is taken whole, even if no merges lead to it

    @property
    def is_byte_level(self) -> bool:
        return bool(self.patterns)

    @property
    def splits_by_case(self) -> bool:
        """llama.cpp has only an approximation of these patterns, in which a combining mark ends a word."""
        return any(UPPER in pattern for pattern in self.patterns)


SENTENCEPIECE = Kind("default")
BYTE_LEVEL = (
    Kind("gpt-2", (GPT2,)),
    Kind("smollm", (DIGIT, GPT2)),
    Kind("llama-bpe", (CL100K,), ignore_merges=True),
    Kind("dbrx", (CL100K,)),
    Kind("qwen2", (QWEN2,)),
    Kind("qwen35", (QWEN35,)),
    Kind("tekken", (TEKKEN,), ignore_merges=True),
    Kind("gpt-4o", (O200K,)),
)


class Unsupported(Exception):
    """Its text goes on from "the tokenizer"."""


def kind_of(description: dict[str, Any]) -> Kind:
    """`description` is the content of tokenizer.json."""
    model = description["model"]
    if model["type"] != "BPE":
        raise Unsupported(f"is of the type {model['type']}, not BPE")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[setting]:
            raise Unsupported(f"sets {setting}")

    normalizers = [step for step in steps(description["normalizer"]) if step["type"] != "NFC"]
    splitters = steps(description["pre_tokenizer"])
    if splitters and splitters[-1]["type"] == "ByteLevel":
        if normalizers:
            raise Unsupported(f"has the normalizer {normalizers[0]['type']}")
        return _byte_level(model, splitters)
    _check_sentencepiece(model, normalizers, splitters)
    return SENTENCEPIECE


def steps(step: Step | None) -> list[Step]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    inner = step.get("normalizers") or step.get("pretokenizers") or []
    return [found for part in inner for found in steps(part)]


def _byte_level(model: dict[str, Any], splitters: list[Step]) -> Kind:
    *earlier, last = splitters
    if last["add_prefix_space"]:
        raise Unsupported("puts a space before the text (add_prefix_space)")
    if not model["merges"] and not model["ignore_merges"]:
        return BYTE_LEVEL[0]  # each byte is a token, however the text is split
    patterns = [_pattern(step) for step in earlier]
    if last["use_regex"]:
        patterns.append(GPT2)
    fitting = [kind for kind in BYTE_LEVEL if kind.patterns == tuple(patterns)]
    if not fitting:
        raise Unsupported(f"splits text by a rule of its own ({' and '.join(patterns) or 'not at all'})")
    return next((kind for kind in fitting if kind.ignore_merges == model["ignore_merges"]), fitting[0])


def _pattern(step: Step) -> str:
    if step["type"] == "Digits" and step["individual_digits"]:
        return DIGIT
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        pattern: str = step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
        if step["behavior"] == "Isolated":
            return pattern
        # Phi-4 and OLMo 3 remove what does not match. A pattern that ends so matches everything.
        if step["behavior"] == "Removed" and step["invert"] and pattern.endswith(BLANKS):
            return pattern
    raise Unsupported(f"has a pre-tokenizer {step['type']} of its own")


def _check_sentencepiece(model: dict[str, Any], normalizers: list[Step], splitters: list[Step]) -> None:
    """Merges run over the whole text, whose spaces are rewritten; an unknown character becomes its bytes."""
    if not model["byte_fallback"]:
        raise Unsupported("is not byte-level, and has no byte fallback")
    rewrites = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    for step in normalizers:
        if step not in (rewrites, {"type": "Prepend", "prepend": SPACE}):
            raise Unsupported(f"has the normalizer {step['type']}")

    has_rewritten = rewrites in normalizers
    for step in splitters:
        if step["type"] == "Metaspace" and step["replacement"] == SPACE and not step["split"]:
            has_rewritten = True
        elif not (has_rewritten and step["type"] == "Split" and step["pattern"] == {"String": " "}):
            raise Unsupported(f"has a pre-tokenizer {step['type']} of its own")  # Gemma's Split finds no space left
    if not has_rewritten:
        raise Unsupported(f"does not write spaces as {SPACE}")

    vocabulary = model["vocab"]
    for byte in range(256):
        if f"<0x{byte:02X}>" not in vocabulary and not (byte < 128 and chr(byte) in vocabulary):
            raise Unsupported(f"has no token for the byte 0x{byte:02X}")
