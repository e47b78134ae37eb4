"""An engine whose model says what a script tells it to, byte by byte, and which records all that it has sampled."""

import json
import zlib

import numpy as np
from tokenizers import Tokenizer

from rollout_service.engines.embedded.server import Token
from tests.support.chat_models import WORDS
from tests.support.fake_engine import FakeEngine, FakeModel


class Script:
    """`say` is called with the context as text and the turn's seed. The turn ends with `end`."""

    def __init__(self, folder, say, end="<|im_end|>"):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.say = say
        self.end = end

    def turn(self, context, seed):
        try:
            text = self.say(self.tokenizer.decode(list(context), skip_special_tokens=False), seed)
        except LookupError as error:  # the test should fail, and not wait for a dead engine
            text = f"The script has no line for this: {error!r}"
        ids = []
        for token in self.tokenizer.encode(text + self.end).tokens:
            ids += map(self.tokenizer.token_to_id, token if token in WORDS else [token])
        return ids


def logprob_after(context):
    """It tells the whole context from any other."""
    return -1 - zlib.crc32(np.array(context, np.int32).tobytes()) % 2**20 / 2**20


class ScriptedModel(FakeModel):
    def __init__(self, folder, say):
        super().__init__(folder, slots=1024, step_seconds=0)
        self.script = Script(folder, say)
        context = json.loads((folder / "config.json").read_text()).get("max_position_embeddings", 0)
        self.settings["max_req_input_len"] = max(context, 2**15)
        self.vocabulary = self.script.tokenizer.get_vocab_size()
        self.end_ids = frozenset([self.script.tokenizer.token_to_id(self.script.end)])
        self._turns = {}

    def _token(self, sequence):
        key = tuple(sequence.prompt), sequence.sampling_seed
        if key not in self._turns:
            self._turns[key] = self.script.turn(*key)
        return Token(self._turns[key][len(sequence.tokens)], logprob_after([*sequence.prompt, *sequence.output]), 0.0)

    def decode(self, ids, special=False):
        return self.script.tokenizer.decode(list(ids), skip_special_tokens=not special)


class ScriptedEngine(FakeEngine):
    def __init__(self, folder, say):
        super().__init__(folder)
        self.model = ScriptedModel(folder, say)
        self.sampled = []  # each turn's context and tokens

    def _reply(self, generation, *arguments):
        self.sampled.append((tuple(generation.prompt), tuple(generation.output)))
        return super()._reply(generation, *arguments)


def trained_turns(sequences):
    """The context and the tokens of each run of trained tokens. Each token's log-prob must be that of its context."""
    turns = []
    for sequence in sequences:
        ids = [*sequence.prompt_ids.tolist(), *sequence.response_ids.tolist()]
        edges = np.flatnonzero(np.diff([0, *sequence.loss_mask.astype(int), 0])) + len(sequence.prompt_ids)
        for start, end in edges.reshape(-1, 2):
            turns.append((tuple(ids[:start]), tuple(ids[start:end])))
            logprobs = sequence.logprobs[start - len(sequence.prompt_ids) : end - len(sequence.prompt_ids)]
            assert logprobs.tolist() == [logprob_after(ids[:index]) for index in range(start, end)]
    return turns
