# Images from SGLang's diffusion server, with their whole trajectories. It needs the extra [diffusion].
model: stabilityai/stable-diffusion-3-medium-diffusers
engine:
  kind: sglang_diffusion
  gpus: [4, 5, 6, 7]                # on one machine, whose other GPUs are the trainer's
  replicas: 4
prompts:
  - path: prompts.txt               # one a line
sampling:
  args:                             # fields of /rollout/generate
    {width: 512, height: 512, num_inference_steps: 10, guidance_scale: 4.5, rollout_noise_level: 0.7}
rewards: [jpeg_compressibility]
filters: [nonzero_std]
batch: {groups: 16, group_size: 8, max_staleness: 1, max_queued_bytes: 8GiB}
run_dir: runs/diffusion
