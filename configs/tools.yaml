# Episodes with a calculator, on a CPU: rollout-service run configs/tools.yaml --batches 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts:
  - task: arithmetic
environment:                        # it gives the reward, so `rewards` is optional
  function: rollout_service.examples.calculator:Calculator
  max_turns: 3
sampling: {max_new_tokens: 32}      # for each turn
batch: {groups: 4, group_size: 4}
