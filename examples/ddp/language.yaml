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
  topk_ratio: 0.1
  anchor: 40
  max_anchor: 40
  epochs: 1
  batch_size: 4
