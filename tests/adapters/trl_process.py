"""For torchrun: one of several TRL processes. It trains twice, and notes what it trained on."""

import json
import sys
from pathlib import Path

import peft
import torch
import trl

import rollout_service
from rollout_service.trainers.trl import GRPOTrainer


class Noting(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        output = super()._generate_and_score_completions(inputs)
        batch = self._rollouts.batch(self._next_batch - 1)
        share = batch.samples[8 * self.args.process_index :][:8]
        with torch.no_grad():
            ids = torch.cat([output["prompt_ids"], output["completion_ids"]], 1)
            mask = torch.cat([output["prompt_mask"], output["completion_mask"]], 1)
            length = output["completion_ids"].shape[1]
            logits = self.model(input_ids=ids, attention_mask=mask).logits[:, -length - 1 : -1]
            logprobs = logits.log_softmax(-1).gather(-1, output["completion_ids"][..., None])[..., 0]
        gaps = (logprobs - output["sampling_per_token_logps"])[output["completion_mask"].bool()]
        errors = output["advantages"] - torch.tensor([sample.advantage for sample in share])
        notes.append({"step": batch.step, "gap": gaps.abs().max().item(), "advantage_error": errors.abs().max().item()})
        return output


if __name__ == "__main__":
    url, model, folder, kind = sys.argv[1:]
    notes = []
    sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    plain = {"use_cpu": True, "ddp_backend": "gloo", "bf16": False, "report_to": "none", "learning_rate": 1e-2}
    args = trl.GRPOConfig(folder, max_steps=3, save_steps=2, **sizes, **plain)
    options = {"peft_config": peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])} if kind == "lora" else {}
    with rollout_service.connect(url) as rollouts:
        Noting(model, rollouts, args, **options).train()
        Noting(model, rollouts, args, **options).train(f"{folder}/checkpoint-2")
    Path(folder, f"notes-{args.process_index}.json").write_text(json.dumps(notes))
