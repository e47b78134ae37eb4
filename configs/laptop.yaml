# No GPU: a small model in the embedded engine. Serve a trainer with: rollout-service run configs/laptop.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine:
  kind: transformers
prompts:
  - task: arithmetic                # generated, so it needs no file
    assistant_prefix: "Answer:"
sampling: {max_new_tokens: 4}
rewards:
  - function: regex
    args: {pattern: '(-?\d+)'}
filters: [nonzero_std]
batch: {groups: 8, group_size: 8, max_staleness: 1}
run_dir: runs/laptop                # running again resumes
