"""The jobs of a chaos run, and the files through which its processes and the harness talk."""

import json
from dataclasses import dataclass

from pipeline import Sampling
from tests.support.noise import noise

RUN = "chaos"
GROUP_EPISODES = 4
PACED_GROUPS = 5  # in a batch
POISON_PROMPT = [1, 1, 1]  # kills the worker that generates from it


@dataclass(frozen=True)
class Workload:
    """Jobs with the numbers up to `jobs`. Most are tiny, and every fiftieth has `long_tokens` a sample.

    With `pictures`, every twentieth has a picture, which a few others share.
    """

    jobs: int
    long_tokens: int
    large: list[int]  # the numbers of the groups of 16 samples of 8,192 tokens
    poison: list[int]
    pictures: bool = False
    episodes: bool = False  # each job is a group of episodes instead
    paced: bool = False  # one rank takes full batches with `max_staleness=1`, and a version follows each

    @property
    def stages(self):
        return ["episode" if self.episodes else "generate", "reward", "reference"]

    def job(self, number):
        """Return the prompt and sampling parameters of a job."""
        if self.episodes:
            sampling = Sampling(n=GROUP_EPISODES, max_tokens=4 + number % 12, seed=number, ignore_eos=True)
            return [{"role": "user", "content": f"task {number}"}], sampling
        prompt = [3 + number % 200, 3 + number // 200 % 200, 3 + number // 40_000]
        n, tokens = 2, 1 + number % 6
        if number in self.poison:
            prompt = POISON_PROMPT
        elif number in self.large:
            n, tokens = 16, 8192
        elif number % 50 == 0:
            tokens = self.long_tokens
        if self.pictures and number % 20 == 10 and number not in self.poison:
            parts = [{"type": "image", "image": noise(number // 60)}, {"type": "text", "text": str(number)}]
            prompt = [{"role": "user", "content": parts}]
        return prompt, Sampling(n=n, max_tokens=tokens, seed=number, ignore_eos=True)


def write_json(path, value):
    """Replace a file atomically, so that a kill never leaves half of it."""
    path.with_suffix(".new").write_text(json.dumps(value))
    path.with_suffix(".new").replace(path)


def read_json(path, default):
    return json.loads(path.read_bytes()) if path.exists() else default
