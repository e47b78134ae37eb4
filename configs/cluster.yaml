# A Ray cluster: make submit CONFIG=configs/cluster.yaml. Trainers on other nodes need ROLLOUT_SERVICE_TOKEN.
model: Qwen/Qwen2.5-32B-Instruct
engine:
  kind: sglang
  replicas: 4
  gpus_per_replica: 2               # tensor parallel, on one node
  gpu_wait_seconds: 600             # for nodes that are still joining, or that an autoscaler has to start
prompts:
  - path: /mnt/rollouts/train.jsonl # read on the job's node only
    template: '{prompt} Put the final answer in \boxed{}.'
sampling: {temperature: 1.0, max_new_tokens: 8192}
rewards:
  - function: math                  # or my_rewards.py:score, from the job's working directory
filters: [nonzero_std]
batch: {groups: 128, group_size: 8, max_staleness: 2}
http:
  host: 0.0.0.0                     # for a trainer and a Prometheus on other machines
  linger_seconds: 90                # so that a scrape sees why a run ended
run_dir: /mnt/rollouts/run          # shared storage: the trainer finds the address here, and a new job resumes
