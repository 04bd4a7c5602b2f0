"""The table of groups in Chromium: its filters, pages, search and links."""

import os
import random

import pytest
from playwright.async_api import expect

from pipeline import Pipeline
from pipeline.outputs import steps
from pipeline.protocol.images import image_hash, image_part
from tests.support.outputs import write
from tests.support.serving import rewarder, serving
from tests.support.viewer import IN_CHROMIUM, append, group, plain_image, rows, sample

pytestmark = IN_CHROMIUM

INSTRUCTION = "Solve the following problem step by step, and put the final answer in a box.\n\n" * 4


def ids(page):
    return rows(page).locator("a.open")


def pictured(id, file, *samples):
    hash = image_hash(file)
    prompt = [{"role": "user", "content": [image_part(hash), {"type": "text", "text": "Which colour?"}]}]
    return group(id, *samples, prompt=prompt, image_hashes=[hash], image_files={hash: file})


async def test_truncated_samples_with_a_reward_above_zero(page, view, tmp_path):
    dice = random.Random(0)

    def random_sample():
        reward, finish = dice.choice([-1, 1]), dice.choice(["stop", "stop", "length"])
        return sample(f"{finish} {reward}", reward, finish_reason=finish)

    groups = [group(f"g{i}", *(random_sample() for _ in range(4))) for i in range(80)]
    wanted = [one.id for one in groups if any(each.text == "length 1" for each in one.samples)]
    await view(append(tmp_path / "out.jsonl", groups), at="#/groups")
    await page.get_by_label("Finish reason").select_option("length")
    await page.get_by_label("Reward from", exact=True).fill("0.01")
    await expect(ids(page)).to_have_text(wanted)
    await expect(rows(page).locator(".prose + .prose p")).to_have_text(["length 1"] * len(wanted))


@pytest.mark.parametrize("sort", ["position", "reward"])
async def test_next_while_steps_are_written_and_after_a_restart(page, view, tmp_path, sort):
    saver = steps.BatchSaver(tmp_path)

    def save(step):
        saver.save([group(f"{step}/{i}", sample("a", i % 2)) for i in range(36)], staleness=0)

    for step in (1, 2, 3):
        save(step)
    places = [(step, i) for step in (3, 2, 1) for i in reversed(range(36))]
    if sort == "reward":
        places.sort(key=lambda place: -(place[1] % 2))
    wanted = [f"{step}/{i}" for step, i in places]

    await view(tmp_path, at="#/groups?start=2&end=2")  # so that the steps are read in another order
    await expect(rows(page)).to_have_count(36)
    await page.evaluate(f"location.hash = '#/groups?sort={sort}'")
    await expect(ids(page)).to_have_text(wanted[:50])
    await page.get_by_role("link", name="Next").focus()
    save(4)
    await page.keyboard.press("Enter")
    await expect(ids(page)).to_have_text(wanted[50:100])
    await expect(ids(page).first).to_be_focused()
    await expect(ids(page).first).to_be_in_viewport()

    save(5)
    await view(tmp_path, at=await page.evaluate("location.hash"))
    await expect(ids(page)).to_have_text(wanted[50:100])
    await page.get_by_role("link", name="Previous").click()
    await expect(ids(page)).to_have_text(wanted[:50])


async def test_a_search_shows_its_match(page, view, tmp_path, fake_url, run):
    pasted = "A train leaves at noon.\n\n  When does it arrive?"
    async with Pipeline(fake_url, run) as pipe, serving(fake_url, run, rewarder("last_number")):
        job = {"completions": ["7", "7"], "meta": {"answer": 7}, "stages": ["reward"], "skip_uniform": True}
        await pipe.submit("How many dwarfs?", id="dropped", **job)
        assert (await anext(pipe.results(groups=1, until_empty=True, save_to=tmp_path))).dropped
    groups = [
        group("lines", sample("At one."), prompt=INSTRUCTION + pasted),
        group("number", sample("No idea."), meta={"answer": 90210}),
        group("deep", sample("Best.", 1), sample("Well, " * 900 + "the Straße is long. " + "So, " * 900, 0)),
    ]
    steps.BatchSaver(tmp_path).save(groups, staleness=0)
    await view(tmp_path, at="#/groups")
    for text, id, match in [
        ("90210", "number", "90210"),
        ("many dwarfs", "dropped", "many dwarfs"),
        ("STRASSE", "deep", "Straße"),
        (pasted, "lines", pasted),
    ]:
        await page.get_by_label("Search").clear()
        await page.keyboard.insert_text(text)
        await expect(ids(page)).to_have_text([id])
        await expect(rows(page).locator("mark")).to_have_text(match)
    await rows(page).first.click()
    await expect(page.locator(".prompt mark").first).to_have_text(pasted)


async def test_rows_can_be_told_apart(page, view, tmp_path):
    rewards = [100.4, 100.1, 99.96, *[0] * 61]
    groups = [
        group(f"g{i}", sample("a", reward), prompt=f"{INSTRUCTION}What is {i} squared?")
        for i, reward in enumerate(rewards)
    ]
    await view(append(tmp_path / "out.jsonl", groups), at="#/groups")
    await expect(rows(page).locator("[data-title=Reward]")).to_have_text(list(map(str, rewards[:50])))
    prompts = await rows(page).locator("[data-title='Id and prompt'] p").all_text_contents()
    assert [prompt.partition("What is ")[2] for prompt in prompts] == [f"{i} squared?" for i in range(50)]
    assert max(map(len, prompts)) < 50


async def test_a_link_opens_after_its_parquet_run_ends(page, view, tmp_path):
    groups = [group(id, sample(f"The sample of {id}")) for id in "abc"]
    partial = append(tmp_path / "out.parquet.partial", groups[:2])
    await view(tmp_path / "out.parquet", at="#/groups")
    link = await ids(page).nth(1).get_attribute("href")
    await ids(page).nth(1).click()
    await expect(page.locator(".sample")).to_contain_text("The sample of b")
    partial.unlink()
    write(tmp_path / "out.parquet", groups)
    await page.reload()
    await expect(page.locator(".sample")).to_contain_text("The sample of b")
    assert page.url.endswith(link)


async def test_a_replaced_step_and_a_deleted_one(page, view, tmp_path):
    steps.BatchSaver(tmp_path).save([group("a", sample("old")), group("b", sample("x" * 2000))], staleness=0)
    path = tmp_path / "rollouts/step-1.jsonl"
    await view(tmp_path, at="#/groups?start=1&end=1")
    await expect(rows(page).last).to_contain_text("old")
    link = await ids(page).last.get_attribute("href")

    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"old", b"new"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` may
    await page.reload()
    await expect(rows(page).last).to_contain_text("new")

    path.unlink()
    await page.reload()
    await expect(page.locator(".empty")).to_contain_text("The groups of step 1 are not kept")
    await page.evaluate("link => location.hash = link", link)
    await expect(page.get_by_role("alert")).to_contain_text("not kept")


async def test_one_prompt_is_followed_through_the_steps(page, view, tmp_path):
    red, blue = plain_image("red"), plain_image("blue")
    saver = steps.BatchSaver(tmp_path)
    for step in (1, 2, 3):
        samples = sample(f"Red {step}", step), sample(f"Green {step}", 0)
        saver.save([pictured("x", blue, sample("Blue", 1)), pictured("y", red, *samples)], staleness=0)
    (tmp_path / "eval").mkdir()
    append(tmp_path / "eval/step-2.jsonl", [pictured("0", red, sample("Held out", 5))])
    await view(tmp_path, at="#/groups?series=training")
    await expect(rows(page).locator("img")).to_have_count(6)
    await rows(page).first.click()
    await page.get_by_role("link", name="Follow this prompt").click()
    texts = ["Red 1", "Green 1", "Red 2", "Green 2", "Held out", "", "Red 3", "Green 3"]
    await expect(rows(page).locator(".prose")).to_have_text(texts)
    await expect(page.locator(".followed")).to_contain_text("Which colour?")
    await expect(page.locator("#chart-reward .line circle")).to_have_count(4)
    await page.locator("#chart-reward .line circle").first.click()
    await expect(page.locator(".sample").first).to_contain_text("Red 1")
