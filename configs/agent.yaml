# An agent that calls the OpenAI API, trained on a CPU: make train-agent
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  - task: arithmetic
    system_prompt: Be brief.
agent:                              # it returns the reward, so `rewards` is optional
  function: rollout_service.examples.calculator_agent:solve
sampling: {max_new_tokens: 8}       # for each turn
filters: [nonzero_std]
batch: {groups: 8, group_size: 8, max_staleness: 1}
evaluations:
  - task: arithmetic
    split: test
    system_prompt: Be brief.
    samples: 2
