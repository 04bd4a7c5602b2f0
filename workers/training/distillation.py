"""On-policy distillation: the reverse KL to a teacher at each position of the student's own samples."""

from collections.abc import Mapping

from torch import Tensor

from pipeline import InvalidRequest
from pipeline.protocol.chat import ChatOptions
from workers.text.tokenizer import Tokenizer
from workers.training.tensors import ScoreTensors


def check_vocabularies(student: str, teachers: Mapping[str, str], chat: ChatOptions | None = None) -> None:
    """Refuse a teacher to which the student's ids mean other tokens, before any weights are loaded.

    Added tokens often differ, and count only if the prompts are a `chat` whose template writes them.
    """
    for name, model in teachers.items():
        ours, theirs = Tokenizer(student), Tokenizer(model)
        if len({ours.fingerprint, theirs.fingerprint} - {None}) > 1:
            raise InvalidRequest(f"teacher {name!r} ({model}) has another tokenizer than {student}")
        for id in ours.encode_prompt([{"role": "user", "content": "?"}], chat) if chat else []:
            token, other = (one.decode([id], [], special=True) for one in (ours, theirs))
            if other not in (token, None):
                raise InvalidRequest(
                    f"teacher {name!r} ({model}) reads {token!r} of {student}'s chat template as {other!r}"
                )


def reverse_kl(
    teacher: ScoreTensors, *, token_ids: Tensor, logprobs: Tensor, old_logprobs: Tensor, top_logprobs: Tensor
) -> Tensor:
    """Estimate KL(student || teacher) at each position. The estimate and its gradient are unbiased.

    The KL is a sum of `p * (log p - log q)` over the vocabulary. The terms of the teacher's top tokens are
    computed, and the drawn token stands for all the others. So more top tokens mean less noise.
    That needs a temperature above 0. No credit passes to earlier positions.

    Args:
        teacher: its scores, with one row for each position.
        token_ids: the drawn tokens.
        logprobs: the student's logprobs of those, with a gradient.
        old_logprobs: the sampler's, whose weights may be older.
        top_logprobs: the student's logprobs of the teacher's top tokens, with a gradient.
    """
    # The log ratios need no gradient: theirs adds up to that of the total probability, which is 0.
    drawn = (logprobs - old_logprobs).exp() * (logprobs.detach() - teacher.logprobs)
    if teacher.top_token_ids is None or teacher.top_logprobs is None:
        return drawn
    top = top_logprobs.exp() * (top_logprobs.detach() - teacher.top_logprobs)
    is_top = (teacher.top_token_ids == token_ids[:, None]).any(1)
    return top.sum(1) + drawn.masked_fill(is_top, 0)
