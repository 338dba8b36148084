# An image classifier on two nodes of unlike speed. It carries on if one of them is lost.
#   gpufleet submit examples/ddp/digits.yaml --wait
# Or on this machine alone:
#   gpufleet train examples/ddp/digits.yaml
name: digits
kind: ddp
code: code
resources:
  nodes: 2
  # gpus: 1    # one rank for each card; without any, one for each node
ddp:
  entry: digits.py:build
  params: {lr: 1e-3}
  policy: cadence
  epochs: 5
  batch_size: 64
  min_nodes: 1
