"""GRPO in plain torch, on the public client alone: python -m rollout_service.trainers.grpo demo --plot reward.png"""

import argparse
import inspect
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

import rollout_service
from rollout_service.trainers.plot import plot

GROUPS_AT_ONCE = 8  # in one forward and backward pass
MAX_IMPORTANCE_WEIGHT = 2.0
MAX_GRADIENT_NORM = 1.0


def backward(model: transformers.PreTrainedModel, batch: rollout_service.Batch, temperature: float) -> None:
    """Adds the gradient of the batch's loss, a mean over its tokens, to the model's."""
    tensors = batch.to_torch(device=model.device)
    group_size = len(batch.groups[0].samples)
    first = min(len(sample.prompt_ids) for sample in batch.samples)  # no earlier token has a loss
    # Models differ in what they call their KV cache.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for rows in torch.arange(len(batch.samples)).split(GROUPS_AT_ONCE * group_size):
        ids = tensors["input_ids"][rows]
        attention_mask = tensors["attention_mask"][rows]
        sampled_logprobs = tensors["logprobs"][rows, first:]
        advantages = tensors["advantages"][rows, first:]
        loss_mask = tensors["loss_mask"][rows, first:]

        # A group's samples share their prompt, so it is read once for all of them.
        cache = model(ids[::group_size, : first - 1], use_cache=True, logits_to_keep=1)[cache_name]
        cache.batch_repeat_interleave(group_size)
        logits = model(ids[:, first - 1 : -1], attention_mask=attention_mask[:, :-1], **{cache_name: cache}).logits
        # The service's log-probs are after temperature, so these must be too.
        targets = ids[:, first:, None]
        logprobs = (logits.float() / temperature).log_softmax(-1).gather(-1, targets)[..., 0]

        # Stale tokens came from older weights. Weighing each by how much likelier it has become corrects for that.
        importance = (logprobs.detach() - sampled_logprobs).exp().clamp(max=MAX_IMPORTANCE_WEIGHT)
        loss = -(importance * advantages * logprobs * loss_mask).sum() / max(batch.loss_tokens, 1)
        loss.backward()


def train(
    rollouts: rollout_service.Client, options: argparse.Namespace, checkpoints: Path
) -> list[rollout_service.Batch]:
    """The training loop: take a batch, make one optimizer step, send the weights. Returns the batches."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)
    model.get_input_embeddings().requires_grad_(False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=options.lr, fused=True)
    batches = []
    for step in range(options.steps):
        if step % options.evaluate_every == 0:
            print(f"version {step}: held-out reward {rollouts.evaluate().mean_reward:.2f}")
        batch = rollouts.batch(step)
        batches.append(batch)
        backward(model, batch, options.temperature)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if options.tensors:
            rollouts.update_weights(model.named_parameters(), version=step + 1)
        else:
            model.save_pretrained(checkpoints / str(step + 1))
            rollouts.update_weights(checkpoints / str(step + 1), version=step + 1)
            shutil.rmtree(checkpoints / str(step), ignore_errors=True)  # only the current version is ever loaded
        reward = batch.stats["reward_before_filter"]
        accepted = batch.stats["acceptance_rate"]
        print(f"step {step}: reward {reward:.2f} before filtering, {accepted:.0%} of groups accepted")
    print(f"version {options.steps}: held-out reward {rollouts.evaluate().mean_reward:.2f}")
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="+", help="a config with one evaluation, then any key=value overrides")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--evaluate-every", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tensors", action="store_true", help="send weights by torch.distributed, not as folders")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if options.device == "cpu":
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # the engine has the other half
    # The service must sample from the model, and at the temperature, that the loss assumes.
    shared = [f"model={options.model}", f"sampling.temperature={options.temperature}"]
    with tempfile.TemporaryDirectory() as folder, rollout_service.launch(*options.config, *shared) as rollouts:
        batches = train(rollouts, options, Path(folder))
        if options.plot:
            plot(batches, rollouts.status().evaluations, options.plot)


if __name__ == "__main__":
    main()
