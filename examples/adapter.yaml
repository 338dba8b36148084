# A LoRA fine-tune that takes about a minute on two CPU cores.
#   gpufleet submit examples/adapter.yaml --wait
name: fleet-log-style
kind: adapter
adapter:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset: fleet_log.jsonl
  steps: 30
  batch_size: 2
  max_length: 96
  lr: 1e-3
  rank: 8
