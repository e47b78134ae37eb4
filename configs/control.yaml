# A Gaussian policy on Gymnasium's pendulum, on a CPU: rollout-service run configs/control.yaml --batches 2
model: random                       # whatever the engine's class takes
engine:
  kind: rollout_service.examples.gaussian_policy:GaussianPolicy
  gpus_per_replica: 0
  args: {task: Pendulum-v1}
prompts:
  - task: arithmetic                # any text will do: it only seeds the starting state
sampling:
  args: {steps: 100}
rewards: [rollout_service.examples.gaussian_policy:episode_return]
filters: [nonzero_std]
batch: {groups: 4, group_size: 4}
