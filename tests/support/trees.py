"""Batches whose sequences share prefixes, and what transformers makes of those sequences one by one."""

from types import SimpleNamespace

import numpy as np
import torch

from rollout_service import Batch, Client, Group, TokenSequence, wire
from rollout_service.core import ledger
from rollout_service.journal.pages import Pages
from rollout_service.journal.store import Commit, Store
from rollout_service.protocol import Page
from tests.support.samples import sample_with

ROW = b'{"prompt": "", "answer": null, "metadata": {}}'


def sequence_of(prompt, response, **fields):
    defaults = {
        "logprobs": np.full(len(response), -1.0, np.float32),
        "versions": np.zeros(len(response), np.int32),
        "loss_mask": np.ones(len(response), bool),
    }
    ids = {"prompt_ids": np.asarray(prompt, np.int32), "response_ids": np.asarray(response, np.int32)}
    return TokenSequence(**ids, **defaults | fields)


def random_groups(chance, groups, group_size, *, longest=12, vocabulary=range(3, 64)):
    """Lists of lists of sequences. Each begins with part of an earlier one, and few ids make for chance prefixes."""
    ids = chance.sample(vocabulary, chance.choice([2, len(vocabulary)]))
    made = [[]]

    def sequence():
        earlier = chance.choice(made[-chance.choice([3, 99]) :])
        tokens = earlier[: chance.randint(0, len(earlier) + 2)]
        tokens += chance.choices(ids, k=chance.randint(max(2 - len(tokens), 0), longest))
        made.append(tokens)
        cut = chance.randint(1, len(tokens) - 1)
        mask = np.array([chance.random() < 0.8 for _ in tokens[cut:]])
        return sequence_of(tokens[:cut], tokens[cut:], loss_mask=mask)

    return [[[sequence() for _ in range(chance.choice([1, 1, 3]))] for _ in range(group_size)] for _ in range(groups)]


def advantages_of(group_id, size):
    return [0.5 * (index + group_id + 1) * (-1) ** index for index in range(size)]


def batch_of(groups, *, vision=None, **fields):
    """A batch that no service has seen, from each group's samples' sequences."""
    made = []
    for group_id, group in enumerate(groups):
        pairs = zip(group, advantages_of(group_id, len(group)), strict=True)
        samples = [sample_with(sequences, group_id=group_id, advantage=advantage) for sequences, advantage in pairs]
        row = {"prompt_id": "", "source": "", "epoch": 0, "prompt": "", "answer": None, "metadata": {}}
        made.append(Group(group_id=group_id, samples=samples, **row, _vision=vision))
    loss_tokens = sum(int(each.loss_mask.sum()) for group in groups for sample in group for each in sample)
    return Batch(0, made, {}, loss_tokens, **{"_packs": True} | fields)


def client_of(groups, folder, **model):
    """A client whose step 0 has these groups, through a real store and its pages."""
    stored, entries = [], []
    for index, group in enumerate(groups):
        samples = [wire.encode_sample(sample_with(sequences, group_id=index)) for sequences in group]
        stored.append(wire.StoredGroup(index, "p:1", "p", 0, ROW, samples, advantages_of(index, len(group))))
        loss_tokens = sum(int(each.loss_mask.sum()) for sample in group for each in sample)
        summary = ledger.Summary(0, lengths=[1] * len(group), loss_tokens=loss_tokens)
        entries += [ledger.Issued(index, index, index + 1), ledger.Accepted(index, summary), ledger.Placed(index)]
    store = Store(folder, {}, 0)
    store.apply(Commit([*entries, ledger.Sealed(0, False)], stored))
    store.close()
    pages = Pages(store, **{"packs": True, "shares": True} | model)
    return Client(SimpleNamespace(page=lambda query, _: wire.decode(wire.encode(pages.page(query)), Page), row=None))


def ids_of(sequence):
    return (*sequence.prompt_ids.tolist(), *sequence.response_ids.tolist())


def prefixes_of(sequences):
    return {ids[: end + 1] for ids in map(ids_of, sequences) for end in range(len(ids))}


def sequences_of(batch):
    return [sequence for sample in batch.samples for sequence in sample.sequences]


def taken_gradients(model):
    """The model's gradients by name, which it then loses. A weight that was not used has zeros."""
    weights = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    gradients = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in weights}
    model.zero_grad()
    return gradients


def loss_of(logprobs, advantages):
    return -(logprobs.exp() + logprobs) @ advantages  # not linear, so that the values count as well


def one_by_one(model, batch, temperature=1.0, inputs_of=lambda sequence: {}):
    """The gradients of the batch's loss, from a plain call of the model on each sequence."""
    for sample in batch.samples:
        for sequence in sample.sequences:
            ids = torch.tensor(ids_of(sequence))
            start = len(sequence.prompt_ids)
            logits = model(input_ids=ids[None], **inputs_of(sequence), use_cache=False).logits[0, start - 1 : -1]
            logprobs = (logits.float() / temperature).log_softmax(-1).gather(1, ids[start:, None])[:, 0]
            loss_of(logprobs, sample.advantage * torch.from_numpy(sequence.loss_mask).float()).backward()
    return taken_gradients(model)


def backward_through(model, micro_batches):
    from rollout_service import token_logprobs

    for tensors in micro_batches:
        mask = tensors["loss_mask"]
        loss_of(token_logprobs(model, tensors)[mask], tensors["advantages"][mask]).backward()


def through(model, micro_batches):
    """The gradients of the same loss, from `token_logprobs`."""
    backward_through(model, micro_batches)
    return taken_gradients(model)


def relative_error(gradients, expected):
    assert gradients.keys() == expected.keys()
    ours, theirs = (torch.cat([each[name].flatten() for name in expected]) for each in (gradients, expected))
    return float((ours - theirs).norm() / theirs.norm())
