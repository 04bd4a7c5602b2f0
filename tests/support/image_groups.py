"""Groups with pictures for a tiny vision-language model, as workers would return them."""

from pipeline import Group, Sample
from pipeline.protocol.images import image_hash
from tests.support.models import ids
from tests.support.vision import oracle_logprobs, picture, processor_of
from workers.text.images import Images

RED, BLUE, TALL = picture(1), picture(2), picture(3, (40, 96))  # the first two have the same tokens


def text(length, seed=0):
    """Ids among which no placeholder is."""
    return [3 + id % 250 for id in ids(length, seed)]


def laid_out(folder, parts, processor_kwargs=None):
    """Join ids and pictures. Returns the ids, and the fields that say which images lie where."""
    images = Images(lambda: processor_of(folder), folder)
    tokens, hashes, positions = [], [], []
    for part in parts:
        if isinstance(part, bytes):
            hashes.append(image_hash(part))
            part = images.ids_of(part, processor_kwargs)
            positions.append((len(tokens), len(tokens) + len(part)))
        tokens += part
    return tokens, {"image_hashes": hashes, "image_positions": positions}


def image_group(folder, prompt, *completions, processor_kwargs=None):
    """A group whose prompt and completions are lists of ids and pictures, with the oracle's logprobs."""
    files = {image_hash(one): one for parts in (prompt, *completions) for one in parts if type(one) is bytes}
    prompt_ids, images = laid_out(folder, prompt, processor_kwargs)
    group = Group(
        id="a", prompt_ids=prompt_ids, image_files=files, processor_kwargs=processor_kwargs, **images
    )
    for reward, parts in enumerate(completions):
        tokens, images = laid_out(folder, parts, processor_kwargs)
        mask = [int(not any(a <= at < b for a, b in images["image_positions"])) for at in range(len(tokens))]
        sample = Sample(token_ids=tokens, loss_mask=mask, reward=reward**2, **images)
        files, positions = group.image_files_of(sample), group.image_positions_of(sample)
        sample.logprobs = oracle_logprobs(folder, prompt_ids, tokens, files, processor_kwargs, 1, positions)
        group.samples.append(sample)
    return group


def mixed_groups(folder):
    """Text, prompts that differ only in a picture, two in a prompt, and some in tools' replies."""
    start, question, call = text(3), text(4, 1), text(3, 2)
    return [
        image_group(folder, [start, question], [text(5, 3)], [call, TALL, text(2, 4)]),
        image_group(folder, [start, RED, question], [text(4, 5)], [text(30, 6)]),
        image_group(folder, [start, BLUE, question], [text(4, 5)], [text(2, 7)]),
        image_group(
            folder,
            [start, RED, question, TALL, text(2)],
            [call, RED, text(3, 8)],
            [call, BLUE, text(3, 8), TALL, call],
        ),
    ]
