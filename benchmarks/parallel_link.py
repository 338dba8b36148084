"""The language example on two CPU ranks with 100 Mbit/s between them, beside stock DDP.

python -m benchmarks.parallel_link [--seeds 0 1 2]

It needs root and two idle cores. The link is emulated: two network namespaces, capped by `tc tbf`, with no
added latency. Stock DDP sets the validation loss to reach. Our side, with the options of the example's job
file, is run afresh for more and more steps until it ends at or below that. Bytes are the interfaces' counts
for the whole run.
"""

import argparse

from benchmarks.parallel_common import EXAMPLES, Result, measure, ours, stock
from gpufleet.textfiles import load_document
from tests.support.netns import Network


def show(name: str, steps: int, result: Result) -> None:
    figures = f"{result.seconds:6.1f} s  {result.bytes_sent / 1e6:7.1f} MB  loss {result.quality['loss']:.4f}"
    print(f"{name:18}{steps:5} steps {figures}", flush=True)


def one_seed(seed: int, steps: int, network: Network) -> None:
    options = load_document((EXAMPLES.parent / "language.yaml").read_text())["ddp"] | {"seed": seed}
    baseline = measure("language", stock, network=network, steps=steps, **options)
    show("stock", steps, baseline)
    for allowed in range(steps, 3 * steps, steps // 3):
        result = measure("language", ours, network=network, steps=allowed, **options)
        show(f"{options['policy']}, {options['compression']}", allowed, result)
        if result.quality["loss"] <= baseline.quality["loss"]:
            print(
                f"Seed {seed}: the same loss {baseline.seconds / result.seconds:.1f} times sooner, "
                f"with {baseline.bytes_sent / result.bytes_sent:.0f} times fewer bytes.\n"
            )
            return
    print(f"Seed {seed}: stock DDP's loss was not reached.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    with Network(2, rate_mbit=100) as network:
        for seed in arguments.seeds:
            one_seed(seed, arguments.steps, network)


if __name__ == "__main__":
    main()
