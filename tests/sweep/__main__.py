"""`python -m tests.sweep [TYPE ...]`: checks a tiny random model of every causal-LM type in transformers."""

import argparse
import asyncio
import logging
import sys
import tempfile
import warnings
from collections import Counter

import transformers

from tests.support.checkpoints import MODEL_TYPES
from tests.sweep.trial import ENGINES, Outcome, try_model_type
from workers.model.checkpoint.loading import quiet


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types, such as qwen3 (default: all)")
    parser.add_argument(
        "--transformers", action="store_true", help="try only `--engine transformers`, also on native types"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(MODEL_TYPES):
        parser.error(f"transformers lists no causal-LM type {min(unknown)!r}")
    engines = {Outcome.TRANSFORMERS: ENGINES[Outcome.TRANSFORMERS]} if arguments.transformers else ENGINES

    quiet()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("workers").setLevel(logging.ERROR)  # a slow path is shown in the type's own line
    counts = Counter()
    for model_type in arguments.types or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            result = asyncio.run(try_model_type(model_type, folder, engines))
        counts[result.outcome] += 1
        print(f"{model_type:26} {result.outcome:22} {result.detail}", flush=True)
    print("\n" + ", ".join(f"{outcome}: {counts[outcome]}" for outcome in Outcome))
    return 1 if counts[Outcome.WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
