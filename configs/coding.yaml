# Claude Code on repositories with hidden tests: see docs/agents.md#train-a-coding-agent.
# First write the tasks: python configs/coding_tasks.py runs/coding-tasks
model: Qwen/Qwen3-4B-Instruct-2507
engine: {kind: sglang}
prompts:
  - path: runs/coding-tasks/train.jsonl
agent:
  harness: claude_code              # or codex, opencode, mini_swe_agent
  workspace: "{repo}"               # each episode works in a copy of the row's folder
  verify:
    files: "{tests}"                # laid over the workspace once the agent has ended
    command: [python3, hidden_test.py]
    timeout_seconds: 30
  max_turns: 30
  timeout_seconds: 120
sampling: {max_new_tokens: 2048}    # for each turn
filters: [nonzero_std]
batch: {groups: 4, group_size: 8, max_staleness: 1}
evaluations:
  - path: runs/coding-tasks/test.jsonl
    samples: 4
run_dir: runs/coding
