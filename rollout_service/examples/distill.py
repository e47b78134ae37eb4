"""On-policy distillation on a CPU: python -m rollout_service.examples.distill

The student samples, the teacher scores those very tokens, and each token's advantage is how much likelier the teacher
finds it. There is no reward. Progress is measured apart from the service, on topics that are never trained on.
"""

import argparse
import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import rollout_service

TOPICS = """rain bread trains sleep music glass bees money rivers chess salt maps fire clocks snow coffee paper stars
    bridges soap whales tea wind rice mirrors deserts wool ships ink forests cheese lamps sand bicycles honey caves
    kites iron owls tides candles volcanoes shoes milk radios ants ice gardens"""
QUESTIONS = ["Tell me about {}.", "Write a line of verse on {}.", "Why do people like {}?", "Name a fact about {}."]
HELD_OUT_TOPICS = 8
SYSTEM_PROMPT = "Be brief."
MAX_NEW_TOKENS = 24


def prompts_on(topics: list[str]) -> list[str]:
    """Returns each question about each topic."""
    return [question.format(topic) for topic, question in itertools.product(topics, QUESTIONS)]


def loss_of(student: Any, batch: rollout_service.Batch) -> torch.Tensor:
    """Returns a loss whose gradient estimates that of the reverse KL from the student to the teacher."""
    tensors = batch.to_torch()
    scored = tensors["loss_mask"]
    logprobs = rollout_service.token_logprobs(student, tensors)[scored]
    advantages = tensors["big_logprobs"][scored] - logprobs.detach()
    importance = (logprobs.detach() - tensors["logprobs"][scored]).exp()  # the batch may be a step old
    return -(importance.clamp(max=2) * (advantages - advantages.mean()) * logprobs).mean()


@torch.no_grad()
def reverse_kl(student: Any, teacher: Any, tokenizer: Any, prompts: list[str]) -> float:
    """Measures the reverse KL in nats a token, over the whole vocabulary, along the student's own responses."""
    chats = [[{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": each}] for each in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = student.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
    ends = ids[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
    made = ends.cumsum(1) - ends.long() == 0  # up to and with the first end
    mask = torch.cat([inputs["attention_mask"], made], 1)
    options = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": made.shape[1] + 1}
    ours, theirs = (each(ids, mask, **options).logits[:, :-1][made].log_softmax(-1) for each in (student, teacher))
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


def distill(options: argparse.Namespace, folder: Path) -> None:
    """Trains the student, and prints its held-out reverse KL as it goes."""
    topics = TOPICS.split()
    held_out = prompts_on(topics[:HELD_OUT_TOPICS])
    (folder / "train.txt").write_text("\n".join(prompts_on(topics[HELD_OUT_TOPICS:])))
    settings = {
        "model": options.student,
        "teachers": [{"name": "big", "model": options.teacher}],
        "prompts": [{"path": folder / "train.txt", "system_prompt": SYSTEM_PROMPT}],
        "sampling": {"max_new_tokens": MAX_NEW_TOKENS},
        "batch": {"groups": 16, "group_size": 1},
        "http": {"port": 0},
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.student, padding_side="left")
    student = transformers.AutoModelForCausalLM.from_pretrained(options.student, dtype=torch.float32)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32)
    optimizer = torch.optim.AdamW(student.parameters(), lr=options.lr, fused=True)
    with rollout_service.launch(settings) as rollouts:
        for step in range(options.steps + 1):
            if step % options.evaluate_every == 0 or step == options.steps:
                print(f"version {step}: held-out reverse KL {reverse_kl(student, teacher, tokenizer, held_out):.3f}")
            if step == options.steps:
                break
            loss_of(student, rollouts.batch(step)).backward()
            torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            student.save_pretrained(folder / f"version-{step + 1}")
            rollouts.update_weights(folder / f"version-{step + 1}", version=step + 1)
            if step:
                shutil.rmtree(folder / f"version-{step}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--evaluate-every", type=int, default=5)
    parser.add_argument("--lr", type=float, default=2e-5)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # the engine and the teacher have the other half
    with tempfile.TemporaryDirectory() as folder:
        distill(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
