"""Runs the tests' differential check on many seeds: `python benchmarks/differential.py --cases 5000`."""

import argparse
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from random_claims import trial

import propc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--timeout", type=float, default=1.0, help="Seconds for each claim.")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.cases)
    trials = {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in tqdm(seeds, mininterval=10):
            try:
                trials[seed] = trial(seed, folder, options.timeout)
            except propc.PropcError as error:
                print(f"Seed {seed} is refused: {error.message}", flush=True)
    wrong = [seed for seed, own in trials.items() if own.is_false_verdict]
    for seed in wrong:
        print(f"False verdict for seed {seed}:\n{trials[seed].text}\n")
    controls = sum(own.is_control_certified for own in trials.values())
    print(f"{len(trials)} cases: {len(wrong)} false verdict(s). With room to spare, {controls} are certified.")
    sys.exit(bool(wrong) or len(trials) < len(seeds))


if __name__ == "__main__":
    main()
