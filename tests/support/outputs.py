"""Groups and output files."""

from pathlib import Path

from pipeline import Group, Sample, Sampling
from pipeline.launch.rollout import open_output


def group(id, rewards, prompt=None):
    """A reward is a number, the parts of one, or the text of an error."""
    samples = []
    for length, reward in enumerate(rewards, 1):
        if isinstance(reward, dict):
            grade = {"reward": sum(reward.values()), "rewards": reward}
        else:
            grade = {"reward_error" if isinstance(reward, str) else "reward": reward}
        span = {"version": 2 + length % 2, "start": 0, "end": length}
        finish_reason = "length" if length == 4 else "stop"
        samples.append(Sample(token_ids=[1] * length, versions=[span], finish_reason=finish_reason, **grade))
    return Group(id=id, prompt=prompt or id, prompt_ids=[1], samples=samples)


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Wie spät?"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
SPANS = [{"version": 3, "start": 0, "end": 1}, {"version": 4, "start": 2, "end": 3}]


def episode():
    branch = Sample(token_ids=[9], loss_mask=[1], scores={"other": {"logprobs": [-3.0]}})
    top = {"top_token_ids": [[1], [2], [3]], "top_logprobs": [[-0.5], [-0.25], [-1.0]]}
    played = Sample(
        token_ids=[5, 6, 7],
        logprobs=[-0.1, 0, -0.3],
        loss_mask=[1, 0, 1],
        versions=SPANS,
        messages=[*CHAT, CALL],
        branches=[branch],
        reward=1.2,
        rewards={"accuracy": 1, "format": 1},
        scores={"big": {"logprobs": [-1, -2, -3], **top}},
    )
    return Group(
        id="episode",
        prompt=[*CHAT, CALL],
        prompt_ids=[1, 2],
        sampling=Sampling(n=2, temperature=0.7, seed=2**53 - 1, stop=["\n"]),
        tools=[{"type": "function", "function": {"name": "f", "parameters": {"default": None}}}],
        chat_template_kwargs={"enable_thinking": False},
        chat_template="{{ messages }}",
        continue_final_message=True,
        tokenizer="abc",
        meta={"answer": "007"},
        samples=[played, Sample(error={"code": "timeout", "message": "late"})],
    )


def write(path, outcomes):
    with open_output(path, {}, retry_failed=False) as output:
        for outcome in outcomes:
            output.write(outcome.row(), outcome.image_files if isinstance(outcome, Group) else None)
        output.finish()
    return path


FIXTURES = Path(__file__).parents[1] / "fixtures"
