# Your own script, with its folder. It reports progress, and goes on from its checkpoint after a preemption.
#   gpufleet submit examples/command.yaml --wait
name: fit-a-line
code: script
command: [python, fit.py, --steps, 50]
resources:
  cpus: 1
  ram: 256MiB
  # vram: 8GiB    # a share of a card
  # gpus: 2       # or whole cards
preemptible: true
time_limit: 10m
