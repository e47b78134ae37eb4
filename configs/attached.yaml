# SGLang servers that already run. Give their keys as SGLANG_API_KEY and SGLANG_ADMIN_API_KEY.
model: Qwen/Qwen2.5-7B-Instruct     # what they were started with; the service reads its tokenizer
engine:
  kind: sglang
  urls:                             # the servers themselves, not a router
    - http://127.0.0.1:30000
    - http://127.0.0.1:30001
prompts:
  - path: train.jsonl
sampling: {temperature: 1.0, max_new_tokens: 2048}
rewards: [math]
filters: [nonzero_std]
batch: {groups: 32, group_size: 8, max_staleness: 2}
run_dir: runs/attached
