"""A trainer that checks each of TRL's gradients against one computed by hand. As a script, one process of torchrun."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
import trl

import rollout_service
from rollout_service.trainers.trl import GRPOTrainer
from tests.support.vision_models import processed

TOLERANCE = 1e-4  # in float32: of a log-prob, and of the norm of a gradient's error over its own


def args_in(folder, **changes):
    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    plain = {"bf16": False, "logging_steps": 1, "report_to": "none", "disable_tqdm": True, "max_grad_norm": 0}
    return trl.GRPOConfig(str(folder), **sizes | plain | {"max_steps": 4, "learning_rate": 3e-3} | changes)


def trained(sample, column):
    return torch.cat([torch.tensor(getattr(each, column)[each.loss_mask]) for each in sample.sequences])


def scored(model, sample, temperature):
    """The log-probs and entropies of a sample's trained tokens. Each sequence goes through the model alone."""
    logprobs, entropies = [], []
    for sequence in sample.sequences:
        ids = torch.tensor([*sequence.prompt_ids, *sequence.response_ids]).long()[None]
        images = {}
        if sequence.images:  # with transformers' own pixels and positions
            theirs = processed(model.name_or_path, "<|image_pad|> " * len(sequence.images), sequence.images)
            images = {name: theirs[name] for name in ("pixel_values", "image_grid_thw")}
            images["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
        places = len(sequence.prompt_ids) + torch.tensor(sequence.loss_mask).nonzero()[:, 0]
        every = (model(input_ids=ids, **images, use_cache=False).logits[0, places - 1] / temperature).log_softmax(-1)
        logprobs.append(every[range(len(places)), ids[0, places]])
        entropies.append(-(every.exp() * every).sum(-1))
    return torch.cat(logprobs), torch.cat(entropies)


def advantages_of(sample):
    """One for each trained token."""
    by_sequence = [torch.full([len(each.loss_mask)], float(sample.advantage)) for each in sample.sequences]
    for (index, start, stop), advantage in zip(sample.turn_spans, sample.turn_advantages, strict=False):
        by_sequence[index][start:stop] = advantage
    return torch.cat([values[each.loss_mask] for values, each in zip(by_sequence, sample.sequences, strict=True)])


def policy_losses(args, sample, logprobs, old):
    """The loss of each of a sample's trained tokens, as the papers give it."""
    advantages = advantages_of(sample)
    gaps = logprobs - old
    ratio = gaps.exp()
    if args.importance_sampling_level == "sequence":  # GSPO, and for advantages by turn GSPO-token
        ratio = gaps.mean().exp()
        if sample.turn_advantages:
            ratio = ratio.detach() * (logprobs - logprobs.detach()).exp()
    if args.loss_type == "cispo":
        return -ratio.detach().clamp(max=args.epsilon_high) * advantages * logprobs
    if args.loss_type == "sapo":
        tau = torch.where(advantages > 0, args.sapo_temperature_pos, args.sapo_temperature_neg)
        return -4 / tau * (tau * (ratio - 1)).sigmoid() * advantages
    if args.loss_type == "vespo":
        whole = gaps.detach().sum().exp()
        power = torch.where(advantages < 0, args.vespo_k_neg, args.vespo_k_pos)
        decay = torch.where(advantages < 0, args.vespo_lambda_neg, args.vespo_lambda_pos)
        return -(whole**power) * (decay * (1 - whole)).exp() * advantages * logprobs
    return torch.maximum(-ratio * advantages, -ratio.clamp(1 - args.epsilon, 1 + args.epsilon) * advantages)


def of_all_processes(value):
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


class Checked(GRPOTrainer):
    """Notes each batch, each optimizer step's error, and how far each micro-batch's log-probs are from those sampled.

    From TRL, the gradient by hand takes only which samples share a micro-batch.
    """

    def __init__(self, model, rollouts, args, **options):
        # The processor of a vision model needs torchvision.
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        super().__init__(str(model), rollouts, args, processing_class=tokenizer, **options)
        self.reference = trl.trainer.utils.create_model_from_path(str(model))
        self.stale = rollouts.status().max_staleness > 0
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.batches, self.errors, self.gaps, self.by_hand = [], [], [], 0
        callback = transformers.TrainerCallback()
        callback.on_pre_optimizer_step = self.compare
        self.add_callback(callback)

    def flat(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return torch.cat([(torch.zeros_like(weight) if each is None else each).flatten() for weight, each in pairs])

    def compare(self, *_, **__):
        expected = torch.stack(of_all_processes(self.by_hand)).mean(0)
        self.errors.append(((self.flat(each.grad for each in self.weights) - expected).norm() / expected.norm()).item())
        self.by_hand = 0

    def counts(self, sample):
        is_masked = self.args.mask_truncated_completions and sample.finish_reason == "length"
        return not is_masked and any(sequence.loss_mask.any() for sequence in sample.sequences)

    @torch.no_grad()
    def _generate_and_score_completions(self, inputs):
        output = super()._generate_and_score_completions(inputs)
        self.batches.append(self._batch)
        self.old = {
            sample: trained(sample, "logprobs") if self.stale else scored(self.model, sample, self.temperature)[0]
            for sample in filter(self.counts, self._batch.samples)
        }
        return output

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        self.latest = super()._get_per_token_logps_and_entropies(*arguments, **options)
        return self.latest

    def _compute_loss(self, model, inputs):
        samples = [row.samples[0] for row in inputs["service_rows"] if self.counts(row.samples[0])]
        loss = self.loss_by_hand(samples)
        self.by_hand += self.flat(torch.autograd.grad(loss, self.weights, allow_unused=True))
        theirs = super()._compute_loss(model, inputs)
        self.gaps.append((self.latest[0] - inputs["sampling_per_token_logps"]).abs().max().item())
        return theirs

    def loss_by_hand(self, samples):
        args = self.args
        scores = [scored(self.model, sample, args.temperature) for sample in samples]
        least_entropy = 0
        if args.top_entropy_quantile < 1:
            entropies = torch.cat(of_all_processes(torch.cat([each.detach() for _, each in scores])))
            least_entropy = entropies.quantile(1 - args.top_entropy_quantile) - 1e-6
        rows = args.per_device_train_batch_size
        tokens = sum(len(logprobs) for logprobs, _ in scores)
        mean_tokens = sum(map(len, self.old.values())) / (args.steps_per_generation * args.world_size)
        total = 0 * self.weights[0].sum()  # a micro-batch may have nothing to train on
        for sample, (logprobs, entropies) in zip(samples, scores, strict=True):
            losses = policy_losses(args, sample, logprobs, self.old[sample]) * (entropies >= least_entropy)
            if args.beta:
                gaps = scored(self.reference, sample, args.temperature)[0].detach() - logprobs
                losses = losses + args.beta * (gaps.exp() - gaps - 1) * (logprobs - self.old[sample]).exp()
            divisors = dict.fromkeys(["grpo", "sapo"], rows * len(logprobs))
            divisors |= dict.fromkeys(["dapo", "cispo", "vespo"], mean_tokens)
            divisors |= {"bnpo": tokens, "dr_grpo": rows * args.max_completion_length, "luspo": rows}
            total = total + losses.sum() / divisors[args.loss_type] - args.entropy_coef * entropies.sum() / tokens
        return total / args.gradient_accumulation_steps


def notes_of(trainer, checkpoint=None):
    """Trains, and returns what the tests compare."""
    passes = []  # of the trainer's own, and not of those by hand

    def note(_, __, inputs):
        if "labels" in inputs:
            packed = "attention_mask" not in inputs
            sequences = (inputs["position_ids"][0] == 0).sum().item() if packed else len(inputs["input_ids"])
            passes.append({"sequences": sequences, "packed": packed, "images": "pixel_values" in inputs})

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(checkpoint)
    steps = [batch.step for batch in trainer.batches]
    return {"steps": steps, "errors": trainer.errors, "gaps": trainer.gaps, "passes": passes}


if __name__ == "__main__":
    url, model, folder, kind = sys.argv[1:]
    settings = {"use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 4, "beta": 0.1}
    settings |= {"max_steps": 3, "save_steps": 2, "loss_type": "grpo" if kind == "lora" else "dapo"}
    if kind == "images":  # so that some micro-batches have no image
        settings |= {"num_generations": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    options = {"peft_config": peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])} if kind == "lora" else {}
    with rollout_service.connect(url) as rollouts:
        refusals = []
        for unfit in (
            {"ddp_find_unused_parameters": False},
            {"activation_checkpointing_kwargs": {"use_reentrant": True}},
        ):
            try:
                Checked(model, rollouts, args_in(folder, **settings, **unfit), **options)
            except rollout_service.ConfigError as error:
                refusals.append(str(error))
        args = args_in(folder, **settings)
        first = notes_of(Checked(model, rollouts, args, **options))
        resumed = notes_of(Checked(model, rollouts, args, **options), f"{folder}/checkpoint-2")
    notes = {name: first[name] + resumed[name] for name in first} | {"refusals": refusals}
    Path(folder, f"notes-{args.process_index}.json").write_text(json.dumps(notes))
