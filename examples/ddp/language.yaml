# A small language model on two nodes with a slow link between them.
#   gpufleet submit examples/ddp/language.yaml --wait
name: language
kind: ddp
code: code
resources:
  nodes: 2
ddp:
  entry: language.py:build
  policy: cadence
  compression: topk
  epochs: 1
  batch_size: 4
