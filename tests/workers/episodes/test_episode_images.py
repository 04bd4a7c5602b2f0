"""Images in episodes. On the stub's tokenizer every picture has the same four ids."""

import asyncio
import base64
import os
import signal

import pytest
from PIL import Image

from pipeline import Group, InvalidRequest, Pipeline, Sample, Sampling, Span
from pipeline.client.sessions import Sessions
from pipeline.config import WorkerConfig
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.protocol import image_sources, limits
from pipeline.protocol.images import chat_image_hashes, image_hash, image_part
from pipeline.serving.role import JobContext
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import Announcement, VersionRegistry
from tests.support.agents import notes
from tests.support.episodes import Counting
from tests.support.processes import until
from tests.support.serving import Sharing, episodes, serving
from tests.support.vision import FAMILIES, oracle_ids, oracle_logprobs, picture, tiny_vlm
from workers.cli.build import build_engine
from workers.engine import stub
from workers.episodes.agent import Episode, call_digest
from workers.episodes.progress import read_episodes
from workers.episodes.recorder import share_prompt
from workers.episodes.turns import Turns
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.text.tokenizer import Tokenizer

AGENT = "tests.support.image_agents:by_name"
FILES = {"a": picture(1), "b": picture(2), "c": picture(3, (40, 80)), "cut": picture(4)[:-60]}
A, B, C, _ = map(image_hash, FILES.values())


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def inline(file):
    return by_url(f"data:image/png;base64,{base64.b64encode(file).decode()}")


def user(*parts):
    return {"role": "user", "content": [inline(FILES[one]) if isinstance(one, str) else one for one in parts]}


class Played:
    """An episode's turns, with a model that says `reply`. A given `context` has an earlier attempt."""

    tokenizer = None

    def __init__(self, context=None, reply="x"):
        self.context, self.reply, self.asked = context or JobContext(), reply, []
        [saved] = read_episodes(self.context, 1)
        self.turns = Turns(Group(id="a", prompt="Hi"), 0, saved, tokenizer=stub.ByteTokenizer(), session=self)

    async def generate(self, ids, sampling, *, image_hashes, image_positions, image_files, **_):
        assert set(image_hashes) <= image_files.keys()
        self.asked.append(list(zip(image_hashes, image_positions, strict=True)))
        spans = [Span(version=0, start=0, end=len(self.reply))]
        return Sample(token_ids=list(self.reply.encode()), text=self.reply, versions=spans)

    async def ask(self, *messages, **fields):
        """Ask with the model's reply between each two of these messages."""
        chat = [
            one for message in messages for one in (message, {"role": "assistant", "content": self.reply})
        ]
        return await self.turns.answer(*self.turns.read(ChatRequest.parse({"messages": chat[:-1], **fields})))

    def sample(self, turns=None):
        return self.turns.sample(None, list(range(len(self.asked))) if turns is None else turns)


def images_of(sample):
    return [one.image_hashes for one in sample.sequences]


async def test_a_later_image_extends_the_sequence_and_a_sampled_placeholder_is_no_image():
    played = Played(reply="\0" * 4)
    await played.ask(user("a"))
    await played.ask(user("a"), user("b", "a"))
    sample = played.sample()
    assert played.asked == [[(A, (6, 10))], [(A, (6, 10)), (B, (22, 26)), (A, (26, 30))]]
    assert chat_image_hashes(sample.messages) == [A, B, A]
    prompt = share_prompt([sample])
    assert (bytes(prompt.ids), prompt.images) == (b"user: \0\0\0\0\n", [(A, 6, 10)])
    assert (images_of(sample), sample.image_positions) == ([[B, A]], [(11, 15), (15, 19)])
    assert sample.loss_mask == [1] * 4 + [0] * 16 + [1] * 4


async def test_histories_that_differ_only_in_a_picture_are_branches_also_after_a_replay():
    played = Played()
    requests = [
        [user("a")],
        [user("b"), user("c")],
        [user("a"), user("c")],
        [user("a"), user("b"), user("c")],
    ]
    for messages in requests:
        await played.ask(*messages)
    sample = played.sample()
    assert images_of(sample) == [[A, B, C], [A, C], [B, C]]
    assert [chat_image_hashes(one.messages) for one in sample.sequences] == images_of(sample)
    assert [sum(one.loss_mask) for one in sample.sequences] == [1, 2, 1]

    replayed = Played(JobContext(bytearray(played.context.journal), played.context.image_files))
    assert [await replayed.ask(*messages) for messages in requests[::-1]] == [3, 2, 1, 0]
    assert (replayed.asked, replayed.sample([0, 1, 2, 3])) == ([], sample)
    assert images_of(replayed.sample([0, 1])) == [[B, C], [A]]


async def test_an_agent_that_drops_an_old_screenshot_branches():
    played = Played()
    await played.ask(user("a"))
    await played.ask({"role": "user", "content": "gone"}, user("b"))
    assert images_of(played.sample()) == [[B], [A]]


async def test_a_shared_prompt_ends_before_the_first_picture_that_differs():
    samples = []
    for names in ("abc", "acc"):
        played = Played()
        await played.ask(user(*names))
        samples.append(played.sample())
    prompt = share_prompt(samples)
    assert (bytes(prompt.ids), prompt.image_hashes) == (b"user: \0\0\0\0", [A])
    assert [one.image_hashes for one in samples] == [[B, C], [C, C]]
    assert [one.image_positions for one in samples] == [[(0, 4), (4, 8)]] * 2


async def test_each_screenshot_is_read_processed_and_saved_once(monkeypatch):
    hashed, processed, saved = [], [], []
    monkeypatch.setattr(image_sources, "image_hash", lambda file: hashed.append(file) or image_hash(file))
    monkeypatch.setattr(stub, "read_picture", processed.append)
    played = Played(JobContext(hold_images=lambda files: asyncio.sleep(0, saved.extend(files.values()))))
    files, sizes = [picture(seed) for seed in range(30)], [0]
    for count in range(1, 31):
        await played.ask(*(user(inline(file)) for file in files[:count]))
        sizes.append(len(played.context.journal) - sum(sizes))
    assert hashed == processed == saved == files
    assert max(sizes) < 1.1 * sizes[2]
    assert b"base64" not in played.context.journal


async def test_a_request_may_name_an_earlier_image_by_its_hash():
    played = Played()
    await played.ask(user("a"))
    await played.ask(user(image_part(A)), user("b"))
    assert images_of(played.sample()) == [[A, B]]


async def test_a_bad_image_is_refused_and_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IMAGES", 2)
    (tmp_path / "a.png").write_bytes(FILES["a"])
    played = Played()
    for parts, error in [
        ([by_url(str(tmp_path / "a.png"))], "no path is opened"),
        ([by_url("https://example.invalid/a.png")], "no URL is fetched"),
        (["a", inline(b"junk")], "image 2: it is not an image"),
        (["cut"], "cannot be decoded"),
        ([image_part(C)], "no such image"),
        (["a", "a", "a"], "more than 2 images"),
    ]:
        with pytest.raises(InvalidRequest, match=error):
            await played.ask(user(*parts))
    with pytest.raises(InvalidRequest, match="the job's processor_kwargs"):
        await played.ask(user("a"), mm_processor_kwargs={"max_pixels": 64})
    assert (played.asked, played.context.image_files) == ([], {})


async def test_images_do_not_count_as_text(monkeypatch):
    monkeypatch.setattr("workers.episodes.turns.MAX_TEXT_BYTES", 500)
    played, words = Played(), {"type": "text", "text": "word " * 50}
    await played.ask(user(words, inline(FILES["a"] + bytes(1000))))
    with pytest.raises(InvalidRequest, match="larger than 500 bytes"):
        await played.ask(user(words), user(words))


def test_once_tells_pictures_apart():
    colours = ["red", "red", "blue"]
    digests = {call_digest(print, [Image.new("RGB", (2, 2), one)], {}, opaque=Episode) for one in colours}
    assert len(digests) == 2


@pytest.fixture
def play(run, tmp_path):
    for name, file in FILES.items():
        (tmp_path / name).write_bytes(file)

    async def play(url, do, pictures=("",), run=run, prompt="What is <image>?", **meta):
        meta |= {"do": do, "folder": str(tmp_path), "pictures": pictures}
        sampling = Sampling(n=len(pictures), max_tokens=4, temperature=0.8, seed=1)
        async with Pipeline(url, run) as pipe:
            stages = ["episode", "reference"]
            return await pipe.generate(
                prompt, sampling, images=[FILES["c"]], stages=stages, meta=meta, timeout=80
            )

    return play


@pytest.mark.expect_log("cannot be decoded")
async def test_a_group_comes_back_with_what_its_episodes_were_shown(fake_url, run, play):
    async with serving(fake_url, run, Counting(), Reference(stub.StubEngine(0.0)), episodes(AGENT)):
        looked, apart, failed, apis = await asyncio.gather(
            play(fake_url, "looks", [["a", "b"], ["a", "cut"]]),
            play(fake_url, "ignores_the_prompt", ["a", "b"]),
            play(fake_url, "looks", [["a", "cut"]]),
            play(fake_url, "uses_each_api"),
        )
    good, bad = looked.samples
    assert (looked.image_hashes, good.image_hashes, bad.image_hashes) == ([C], [A, B], [A])
    assert (good.reward, bad.error.code) == (40, "agent_error")
    assert "cannot be decoded" in bad.error.message
    assert (apart.image_hashes, [one.image_hashes for one in apart.samples]) == ([], [[A], [B]])
    assert (failed.sequences, failed.image_files) == ([], {C: FILES["c"], A: FILES["a"]})
    assert (images_of(apis.samples[0]), apis.samples[0].reward) == ([[B], [A]], 1)
    for group in looked, apart, apis:
        assert group.image_files == {A: FILES["a"], B: FILES["b"], C: FILES["c"]}


@pytest.mark.slow
async def test_stale_episodes_start_again_from_the_given_prompt_and_can_be_rescored(
    any_url, run, play, tmp_path
):
    class Outdated(Counting):
        async def handle(self, job, context):
            job = await super().handle(job, context)
            job.samples[0].versions[0].version = job.min_version
            return job

    meta = {"do": "ignores_the_prompt", "folder": str(tmp_path), "pictures": ["a"]}
    roles = Outdated(), Reference(stub.StubEngine(0.0)), episodes(AGENT)
    async with serving(any_url, run, *roles) as workers, Pipeline(any_url, run) as pipe:
        for id, images in ("text", []), ("shown", [FILES["c"]]):
            await pipe.submit(
                "Go.", Sampling(max_tokens=2), id=id, images=images, stages=["episode"], meta=meta
            )
        await until(lambda: workers[2]._jobs.activity.ended == 2, 80)
        async with Connection(any_url, run) as connection:
            await VersionRegistry(connection).announce(Announcement(version=2, base=2, url="", digest=""))
        batch = await anext(pipe.results(groups=2, max_staleness=0, timeout=20))
        shown, text = sorted(batch.groups, key=lambda group: group.id)
        await batch.commit()
        assert (batch.regenerated, text.prompt, chat_image_hashes(shown.prompt)) == (2, "Go.", [C])
        assert (text.all_image_hashes, shown.all_image_hashes) == ([A], [C, A])
        for group in text, shown:
            scored = await pipe.rescore(group, ["reference"])
            assert (scored.image_files, len(scored.samples[0].ref_logprobs)) == (group.image_files, 2)


def check_logprobs(folder, group):
    for one in group.sequences:
        files, positions = group.image_files_of(one), group.image_positions_of(one)
        expected = oracle_logprobs(folder, group.prompt_ids, one.token_ids, files, None, 0.8, positions)
        sampled = [loss * value for loss, value in zip(one.loss_mask, expected, strict=True)]
        assert one.logprobs == pytest.approx(sampled, abs=1e-3)
        assert one.ref_logprobs == pytest.approx(expected, abs=1e-3)


def model_roles(folder):
    engine = build_engine(WorkerConfig(model=folder, device="cpu", cache_gib=0.02))
    return Generate(engine), Sharing(engine)


LETTERS = {"regex": "[a-z]{4}"}  # a random model's other tokens do not survive as text, so they would branch


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
async def test_a_picture_in_a_tools_reply_has_the_models_own_ids_and_logprobs(family, fake_url, run):
    """The test is the agent, which saves a process for each family."""
    folder, context = tiny_vlm(family), JobContext()
    group = Group(id="a", prompt="Hi", sampling=Sampling(max_tokens=4, temperature=0.8, seed=1))
    tokenizer = Tokenizer(folder)

    async def look(index, saved, names):
        turns = Turns(group, index, saved, tokenizer=tokenizer, session=sessions.open(str(index)))
        chat = []
        for message in [user("c"), *({**user(name), "role": "tool"} for name in names)]:
            request = ChatRequest.parse({"messages": [*chat, message], **LETTERS})
            number = await turns.answer(*turns.read(request))
            chat += [message, {"role": "assistant", "content": saved.turns[number].turn.drawn.text}]
        return turns.sample(None, list(range(number + 1)))

    async with serving(fake_url, run, *model_roles(folder)), Connection(fake_url, run) as connection:
        sessions = Sessions(connection)
        group.samples = await asyncio.gather(*map(look, (0, 1), read_episodes(context, 2), ("ac", "b")))
        await sessions.close()
        shared = share_prompt(group.samples)
        group.prompt_ids, group.image_files = shared.ids, context.image_files
        group.image_hashes, group.image_positions = shared.image_hashes, shared.image_positions
        async with Pipeline(fake_url, run) as pipe:
            group = await pipe.rescore(group, ["reference"])
    assert [images_of(sample) for sample in group.samples] == [[[A, C]], [[B]]]
    for sample in group.samples:
        prompt_ids = oracle_ids(folder, sample.messages[:-1], group.image_files)
        assert group.prompt_ids + sample.token_ids[:-4] == prompt_ids
    check_logprobs(folder, group)


@pytest.mark.slow
@pytest.mark.expect_log("no live episode worker")
async def test_an_episode_with_pictures_survives_its_worker(real_url, run, processes, play, tmp_path):
    folder = tiny_vlm("qwen3_vl")
    async with serving(real_url, run, *model_roles(folder)):
        worker = processes.worker(real_url, run, "episode", "--agent", AGENT, "--lease=1")
        moved = asyncio.create_task(play(real_url, "looks", [["a", "b"]], fields=LETTERS, pause=True))
        await until(lambda: notes(tmp_path), 80)
        os.kill(worker.pid, signal.SIGKILL)
        (tmp_path / "go").touch()
        async with serving(real_url, run, episodes(AGENT)):
            moved = await moved
            undisturbed = await play(real_url, "looks", [["a", "b"]], fields=LETTERS)
    assert images_of(moved.samples[0]) == [[A, B]]
    assert moved.samples[0].token_ids == undisturbed.samples[0].token_ids
    check_logprobs(folder, moved)
