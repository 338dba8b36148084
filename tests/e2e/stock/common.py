"""The options and data of the scripts here. Each uses its library as usual, and no gpufleet."""

import argparse

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--report-to", default="none")
options = parser.parse_args()
ROWS = [[(start + step) % 50 + 3 for step in range(32)] for start in range(96)]
