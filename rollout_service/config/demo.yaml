# A small chat model adds two numbers. It runs on a CPU: rollout-service run demo --batches 3
model: HuggingFaceTB/SmolLM2-135M-Instruct
engine:
  kind: transformers
  dtype: float32
prompts:
  - task: arithmetic
    assistant_prefix: "Answer:"   # without it this model never gets to the number in 4 tokens
sampling: {temperature: 1.0, max_new_tokens: 4}
rewards:
  - function: regex
    args: {pattern: '(-?\d+)'}    # the first integer must equal the answer
filters: [nonzero_std]
batch: {groups: 8, group_size: 8, max_staleness: 1}
evaluations:
  - task: arithmetic
    split: test
    assistant_prefix: "Answer:"
    samples: 4
