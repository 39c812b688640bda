"""A tokenizer.json as the tokenizer.* keys of a GGUF file."""

from __future__ import annotations

import itertools
import json
import re
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import normalizers

from loratrain import InputError
from loratrain.pretrained.gguf.vocabulary_kinds import SPACE, Unsupported, kind_of, steps
from loratrain.pretrained.gguf.vocabulary_template import chat_templates, prompt_text

if TYPE_CHECKING:
    import gguf

    from loratrain.prepare.examples import Encoder

PROBE = [{"role": role, "content": "Some words."} for role in ("user", "assistant", "user")]
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
NO_MERGE = "[no merge]"  # llama.cpp wants one at least, and this joins no two tokens
# llama.cpp ends generation at the token in each of these keys, and has no key for a list of tokens.
STOP_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# If this is in a model's name, llama.cpp drops the whitespace after every added token but the last three of these.
# It fails to load such a model unless it has all four.
STRIPPING_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
PHI3_TOKENS = ("</s>", "<unk>", "<s>", "<|endoftext|>")


def add_vocabulary(writer: gguf.GGUFWriter, encoder: Encoder, size: int, system: str | None = None) -> None:
    """`size` is the number of rows in the embedding. Call it after `add_name`: the name changes how llama.cpp reads."""
    vocabulary = Vocabulary(encoder)
    tokens, types = vocabulary.tokens_and_types(size)
    writer.add_tokenizer_model("gpt2" if vocabulary.kind.is_byte_level else "llama")
    writer.add_tokenizer_pre(vocabulary.kind.pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    # SentencePiece goes by scores, but Ollama reads Gemma 4's merges.
    writer.add_token_merges([f"{left} {right}" for left, right in vocabulary.merges] or [NO_MERGE])
    if not vocabulary.kind.is_byte_level:
        writer.add_token_scores(vocabulary.scores(tokens))
        writer.add_add_space_prefix(vocabulary.adds_space)
    _add_special_ids(writer, encoder, size)
    templates = chat_templates(encoder, system)
    writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])

    earlier = writer.kv_data[0].pop("general.name", None)
    writer.add_name(vocabulary.model_name(earlier.value if earlier else ""))


def adds_bos(encoder: Encoder) -> bool:
    """Whether the servers put BOS before every prompt. If not, it is there only where the template prints it."""
    tokenizer = encoder.tokenizer
    if encoder.template is None:
        return bool(tokenizer.opening)
    if is_gemma4(tokenizer.model_config):
        return False  # Ollama prints its prompt with BOS, and would add another
    bos = tokenizer.special.get("bos_token", "")
    return tokenizer.opening == [tokenizer.added.get(bos)] and prompt_text(encoder, PROBE[:1]).startswith(bos)


def is_gemma4(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")).startswith("gemma4")


def stop_ids(encoder: Encoder) -> list[int]:
    """EOS first, since templates print it by that name, and then the token that ends a reply."""
    tokenizer = encoder.tokenizer
    reply_end = tokenizer.added.get(encoder.template.end_token or "") if encoder.template else None
    ordered = [tokenizer.eos, reply_end, *sorted(encoder.stop_tokens())]
    return [id for id in dict.fromkeys(ordered) if id is not None]


def _add_special_ids(writer: gguf.GGUFWriter, encoder: Encoder, size: int) -> None:
    tokenizer = encoder.tokenizer
    ids = {}
    for key, name in (("bos", "bos_token"), ("unknown", "unk_token"), ("padding", "pad_token")):
        ids[key] = tokenizer.backend.token_to_id(tokenizer.special.get(name, ""))
    if adds_bos(encoder):
        ids["bos"] = tokenizer.opening[0]

    stops = [id for id in stop_ids(encoder) if id < size]
    if stops:
        ids["eot"] = stops[0]  # without this key, Ollama's Gemma 4 stops at the id 106
    ids |= dict(zip(STOP_KEYS, stops, strict=False))
    for key, id in ids.items():
        if id is not None and id < size:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", id)
    writer.add_array("tokenizer.ggml.eos_token_ids", stops)  # for Ollama's own engine
    writer.add_add_bos_token(adds_bos(encoder))
    writer.add_add_eos_token(False)


class Vocabulary:
    """Our tokenizer, and the settings with which llama.cpp does the same. Making this refuses one that has none."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.description = json.loads(self.tokenizer.backend.to_str())
        self.merges: list[list[str]] = self.description["model"].get("merges", [])
        try:
            self.prompt = prompt_text(encoder, PROBE)
        except InputError:  # it takes one question only
            self.prompt = prompt_text(encoder, PROBE[:1])
        try:
            self.kind = kind_of(self.description)
            if encoder.template is None and len(self.tokenizer.opening) > 1:
                raise Unsupported("puts more than one token before the text")
            self.adds_space, self.strips = self._find_spacing()
        except Unsupported as reason:
            raise InputError(
                f"--export.gguf: the tokenizer {reason}, so llama.cpp would not give the tokens that are trained. "
                f"Leave the flag out, and serve the merged model (--export.what model). See {self.tokenizer.file}."
            ) from None

    def _find_spacing(self) -> tuple[bool, bool]:
        """Whether llama.cpp is to put a space before each run of text, and to drop whitespace after added tokens.

        It does either everywhere or nowhere, and tokenizer.json has more ways. The chat's own prompt decides.
        """
        backend = self.tokenizer.backend
        ours = [backend.id_to_token(id) for id in self.tokenizer.encode(self.prompt).ids]
        on_plain_text = self.tokenizer.adds_space
        spaces = [False] if self.kind.is_byte_level else [on_plain_text, not on_plain_text]
        can_strip = all(token in self.tokenizer.added for token in PHI3_TOKENS)
        for strips, adds_space in itertools.product([False, True] if can_strip else [False], spaces):
            if self._read_as_llama_cpp(self.prompt, adds_space, strips) == ours:
                return adds_space, strips
        raise Unsupported("treats the spaces beside this chat template's special tokens in a way of its own")

    def _read_as_llama_cpp(self, text: str, adds_space: bool, strips: bool) -> list[str | None]:
        reader = tokenizers.Tokenizer(self.tokenizer.backend.model)
        if self.kind.is_byte_level:
            reader.pre_tokenizer = self.tokenizer.backend.pre_tokenizer
        else:
            prefix = [normalizers.Prepend(SPACE)] if adds_space else []
            reader.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        for token in self.tokenizer.added:
            if token in text:
                rstrip = strips and token not in PHI3_TOKENS[1:]
                reader.add_tokens([tokenizers.AddedToken(token, normalized=False, rstrip=rstrip)])
        return [reader.id_to_token(id) for id in reader.encode(text).ids]

    def model_name(self, name: str) -> str:
        if not self.strips:
            return STRIPPING_NAME.sub(r"\1 \2", name)
        return name if STRIPPING_NAME.search(name) else f"{name} (Phi-3 tokenizer)".strip()

    def tokens_and_types(self, size: int) -> tuple[list[str], list[int]]:
        from gguf import TokenType

        tokens = [f"[no token {id}]" for id in range(size)]
        types: list[int] = [TokenType.UNUSED] * size
        control = self._control_tokens()
        runs = self._whitespace_runs()
        for token, id in (self.description["model"]["vocab"] | self.tokenizer.added).items():
            if id >= size:
                continue  # the model has no row for it
            tokens[id] = token
            if token in control:
                types[id] = TokenType.CONTROL
            elif not self.kind.is_byte_level and BYTE_TOKEN.fullmatch(token):
                types[id] = TokenType.BYTE
            elif token not in self.tokenizer.added or token in runs:
                types[id] = TokenType.NORMAL
            else:
                types[id] = TokenType.USER_DEFINED
        return tokens, types

    def _control_tokens(self) -> set[str]:
        """llama-server leaves control tokens out of an answer. So only those that frame a turn are marked as such."""
        stops = self.encoder.stop_tokens()
        named = self.tokenizer.special.values()
        return {
            token
            for token in self.tokenizer.control
            if token in named or token in self.prompt or self.tokenizer.added[token] in stops
        }

    def _whitespace_runs(self) -> set[str]:
        """Gemma lists these as added tokens, though its merges lead to them too.

        As added ones, llama.cpp would print ▁▁ for two spaces, and Ollama would split an empty line in two tokens.
        """
        if self.kind.is_byte_level or self.tokenizer.adds_space:
            return set()
        model = self.tokenizer.backend.model
        runs = [token for token in self.tokenizer.added if token.replace(SPACE, " ").isspace()]
        return {run for run in runs if [piece.value for piece in model.tokenize(run)] == [run]}

    def scores(self, tokens: list[str]) -> list[float]:
        """SentencePiece joins first the pair whose token has the best score, where BPE takes the earliest merge."""
        ranks: dict[str, int] = {}
        for rank, (left, right) in enumerate(self.merges):
            ranks.setdefault(left + right, rank)
        return [-float(ranks.get(token, len(self.merges))) for token in tokens]

    def notices(self) -> list[str]:
        """The rare texts for which llama.cpp's tokens will differ all the same."""
        found = []
        if any(step["type"] == "NFC" for step in steps(self.description["normalizer"])):
            found.append("does not compose accents as this tokenizer does. Send it text in the usual form, NFC.")
        if self.kind.splits_by_case:
            found.append(
                "may split words with combining marks, as in Hindi and Thai, in another way than training did."
            )
        if tokens := self._otherwise_spaced():
            found.append(f"treats whitespace beside {_listed(tokens)} in another way than training did.")
        if words := self._otherwise_merged():
            found.append(f"splits {len(words):,} word(s) in another way than training did: {_listed(words)}.")
        if extra := stop_ids(self.encoder)[len(STOP_KEYS) :]:
            found.append(f"takes {len(STOP_KEYS)} stop tokens, and may not stop at the ids {_listed(extra)}.")
        return [f"llama.cpp {text}" for text in found]

    def _otherwise_spaced(self) -> list[str]:
        return [
            token["content"]
            for token in self.description["added_tokens"]
            if token["lstrip"]
            or token["single_word"]
            or token["rstrip"] != (self.strips and token["content"] not in PHI3_TOKENS[1:])
        ]

    def _otherwise_merged(self) -> list[str]:
        """Where only one of the two ignores merges: the tokens to which merges do not lead."""
        model = self.description["model"]
        if model["ignore_merges"] == self.kind.ignore_merges:
            return []
        merging = tokenizers.models.BPE(model["vocab"], [(left, right) for left, right in self.merges])
        words = [token for token in model["vocab"] if token not in self.tokenizer.added]
        return [self.tokenizer.decode([model["vocab"][word]]) for word in words if len(merging.tokenize(word)) > 1]


def _listed(items: list[str] | list[int]) -> str:
    shown = ", ".join(map(repr, items[:4]))
    return f"{shown} and more" if len(items) > 4 else shown
