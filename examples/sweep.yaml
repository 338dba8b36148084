# Eight adapters over one copy of the base model.
# The worse half stops at a quarter of the steps, and again at half.
#   gpufleet submit examples/sweep.yaml --wait
name: fleet-log-sweep
kind: adapter
adapter:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset: fleet_log.jsonl
  steps: 20
  batch_size: 2
  max_length: 96
sweep:
  lr: [3e-5, 1e-4, 3e-4, 1e-3]
  rank: [4, 16]
early_stopping: true
