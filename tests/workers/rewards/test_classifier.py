"""`--reward model:PATH`, against a plain forward pass of each sample alone."""

import asyncio
import json
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from pipeline.client.jobs import make_job
from pipeline.config import WorkerConfig
from pipeline.launch.placement import plan
from pipeline.launch.plan import Device, Host, Job, stage_workers
from pipeline.protocol.errors import ModelRefused
from tests.support.models import build, save
from tests.support.processes import rollstream
from tests.support.serving import running
from tests.support.viewer import plain_image, with_images
from workers.model.classifier import Classifier
from workers.rewards.classifier import ClassifierSource

CHAT = [{"role": "user", "content": "Name a river."}]
TEXTS = ["Nile", "The Amazon, in Brazil", "", "Po</s>"]


def classifier(folder, kind="llama", **changes):
    config = build(kind).config if kind in ("llama", "gpt2") else None
    config = config or AutoConfig.for_model(
        kind, vocab_size=300, hidden_size=48, num_hidden_layers=2, intermediate_size=32, initializer_range=0.2
    )
    config.update({"num_labels": 1, **changes})
    torch.manual_seed(0)
    return save(AutoModelForSequenceClassification.from_config(config), folder)


def plain_scores(name, prompt, texts, add_special_tokens=False):
    model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(name)
    scores = []
    for text in texts:
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt + text, add_special_tokens=add_special_tokens)
        else:
            ids = tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": text}])[
                "input_ids"
            ]
        scores.append(model(torch.tensor([ids])).logits.item())
    return pytest.approx(scores, abs=1e-4)


async def graded(name, *jobs, **options):
    async with running(ClassifierSource(name, WorkerConfig(device="cpu", **options))) as source:
        return await asyncio.gather(*(source.grade(job, job.samples) for job in jobs))


def rewards(grades):
    return [grade.reward for grade in grades]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("classifier"))


@pytest.mark.parametrize(("kind", "pad_id"), [("llama", 2), ("llama", 0), ("llama", None), ("gpt2", None)])
async def test_scores_equal_a_plain_pass_whatever_the_pad_token(tmp_path, kind, pad_id):
    name = classifier(tmp_path, kind, pad_token_id=pad_id)
    texts = [*TEXTS, "<unk>"]
    chat, text = await graded(name, make_job(CHAT, completions=texts), make_job("River: ", completions=texts))
    assert rewards(chat) == plain_scores(name, CHAT, texts)
    assert rewards(text) == plain_scores(name, "River: ", texts)


@pytest.mark.expect_log("padding changes the scores")
@pytest.mark.parametrize(("kind", "can_pad"), [("llama", True), ("bert", True), ("convbert", False)])
def test_padding_that_changes_a_score_by_little_is_found_in_bfloat16(tmp_path, kind, can_pad):
    config = AutoConfig.from_pretrained(classifier(tmp_path, kind, initializer_range=0.1))
    assert Classifier(config, "cpu", "bfloat16").can_pad == can_pad


@pytest.mark.expect_log("padding changes the scores")
@pytest.mark.parametrize("kind", ["bert", "fnet"])  # FNet takes no attention mask
async def test_an_encoder_gets_its_cls_token(tmp_path, kind):
    name = classifier(tmp_path, kind)
    tokenizer = AutoTokenizer.from_pretrained(name, cls_token="<s>")
    tokenizer.chat_template = None
    (tmp_path / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(name)
    text, chat = await graded(name, make_job("River: ", completions=TEXTS), make_job(CHAT, completions=["a"]))
    assert rewards(text) == plain_scores(name, "River: ", TEXTS, add_special_tokens=True)
    assert "has no chat template" in chat[0].error


async def test_episodes_and_continued_messages_are_scored_whole(model):
    episode = make_job("the agent's own", completions=["ignored"])
    episode.samples[0].messages = [*CHAT, {"role": "assistant", "content": "The Nile"}]
    continued = make_job([*CHAT, {"role": "assistant", "content": "The"}], completions=[" Nile"])
    continued.continue_final_message = True
    for grades in await graded(model, episode, continued):
        assert rewards(grades) == plain_scores(model, CHAT, ["The Nile"])


@pytest.mark.expect_log("out of memory")
@pytest.mark.parametrize("tokens_that_fit", [1000, 60])
async def test_batches_span_groups_within_the_budget_and_the_memory(model, monkeypatch, tokens_that_fit):
    source = ClassifierSource(model, WorkerConfig(device="cpu", step_tokens=120))
    batches, score = [], Classifier.score

    def recording(self, sequences):
        batches.append((len(sequences), len(sequences) * max(map(len, sequences))))
        if batches[-1][1] > tokens_that_fit:
            raise MemoryError
        return score(self, sequences)

    monkeypatch.setattr(Classifier, "score", recording)
    texts = ["x" * length for length in range(20)]
    jobs = [make_job("q", completions=[text]) for text in texts]
    cancelled, *grading = [asyncio.create_task(source.grade(job, job.samples)) for job in [jobs[0], *jobs]]
    await asyncio.sleep(0.1)
    cancelled.cancel()
    async with running(source):
        grades = [grade for [grade] in await asyncio.gather(*grading)]
    assert rewards(grades) == plain_scores(model, "q", texts)
    assert max(size for size, _ in batches) > 1
    assert max(tokens for _, tokens in batches) <= 120


async def test_a_sample_that_cannot_be_scored_costs_only_itself(model):
    jobs = make_job("q", completions=["x" * 512, "x" * 511]), make_job([5, 6], completions=["x"])
    [long, fits], [of_ids] = await graded(model, *jobs, step_tokens=16)
    assert (long.reward, of_ids.reward) == (None, None)
    assert "513 tokens" in long.error
    assert "prompt as text or chat" in of_ids.error
    assert [fits.reward] == plain_scores(model, "q", ["x" * 511])


def test_what_is_no_reward_model_is_refused(tiny, tmp_path):
    with pytest.raises(ModelRefused, match=r"not a sequence classifier.*LlamaForCausalLM"):
        ClassifierSource(tiny(), WorkerConfig(device="cpu"))
    with pytest.raises(ModelRefused, match="has 3 labels"):
        ClassifierSource(classifier(tmp_path / "three", num_labels=3), WorkerConfig(device="cpu"))
    headless = build(tie_word_embeddings=True, num_labels=1)
    config = Path(save(headless, tmp_path / "headless"), "config.json")
    config.write_text(config.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    with pytest.raises(ModelRefused, match=r"lacks 1 weights: score\.weight"):
        ClassifierSource(str(config.parent), WorkerConfig(device="cpu"))


@pytest.mark.parametrize(
    ("reward", "device", "share"), [("model:a/b", "cuda:1", 0.45), ("math_verify", None, None)]
)
def test_up_gives_a_reward_model_a_device_and_a_share(reward, device, share):
    stages = stage_workers(WorkerConfig(reward=reward, engine="vllm"), model="m", reference=None)
    host = Host("a", [Device("cuda:0"), Device("cuda:1")], cores=6)
    _, neighbour, grader = (one.worker for one in plan([host], Job(stages), {}).workers)
    assert (grader.device, grader.memory_share, neighbour.memory_share) == (device, share, share)


@pytest.mark.slow
def test_run_weighs_a_classifier_beside_a_function(model, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": CHAT, "completions": TEXTS, "answer": "Nile"}))
    flags = f"--reward=helpful=model:{model}@0.5", "--reward=exact_match", "--device=cpu", "--step-tokens=99"
    samples = json.loads(rollstream("run", tmp_path / "in.jsonl", "-o", "-", *flags).stdout)["samples"]
    assert [sample["rewards"]["helpful"] for sample in samples] == plain_scores(model, CHAT, TEXTS)
    assert samples[0]["reward"] == 1 + 0.5 * samples[0]["rewards"]["helpful"]


async def test_a_huge_sample_is_refused_without_encoding_all_of_it(model):
    source = ClassifierSource(model, WorkerConfig(device="cpu"))
    tokenizer = source._encoder._tokenizer
    job = make_job("River: ", completions=["Nile " * 800_000])
    with patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        async with running(source):
            [grade] = await source.grade(job, job.samples)
    assert grade.error
    assert 0 < sum(len(call.args[0]) for call in encode.call_args_list) < 400_000


async def test_images_are_refused_by_name(model):
    job = with_images("a", plain_image("red"), plain_image("blue"))
    [grades] = await graded(model, job)
    assert {grade.error for grade in grades} == {
        f"the reward model {model} is given only text, so it cannot grade images"
    }
