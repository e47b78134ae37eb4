# One node whose last four GPUs generate: rollout-service run configs/gpu-node.yaml. See docs/engines.md.
model: Qwen/Qwen2.5-7B-Instruct
engine:
  kind: sglang
  gpus: [4, 5, 6, 7]                # start the trainer with CUDA_VISIBLE_DEVICES=0,1,2,3
  replicas: 4                       # one GPU each
  args: {mem_fraction_static: 0.85} # any flag of SGLang's
prompts:
  - path: train.jsonl               # with the fields prompt and answer
    template: '{prompt} Put the final answer in \boxed{}.'
sampling: {temperature: 1.0, max_new_tokens: 4096}
rewards:
  - function: math
  - function: overlong_penalty
filters:
  - function: nonzero_std
    args: {score: math}             # so that the length penalty alone makes no spread
batch: {groups: 64, group_size: 8, max_staleness: 2}
run_dir: runs/gpu-node
