"""The page in headless Chromium, served by `rollstream view`."""

import asyncio
import json
import re

import pytest
from playwright.async_api import expect
from transformers import AutoTokenizer

from pipeline import Failure, Pipeline, Sampling
from pipeline.outputs.steps import BatchSaver
from tests.support.outputs import write
from tests.support.processes import rollstream
from tests.support.serving import Scripted, rewarder, serving, stubs_that_refuse_large_ids
from tests.support.viewer import (
    IN_CHROMIUM,
    MARKUP,
    append,
    episode,
    group,
    plain_image,
    rows,
    sample,
    with_images,
)

pytestmark = IN_CHROMIUM


@pytest.mark.expect_log("no live reward worker")
async def test_a_live_run_from_its_start_to_an_outage(page, view, server):
    await view("--redis", server.url)
    await expect(page.get_by_text("No job has ended in this run")).to_be_visible()
    job = {"sampling": Sampling(n=2, max_tokens=3), "stages": ["generate", "reward"], "meta": {"answer": 7}}
    async with Pipeline(server.url) as pipe, serving(server.url, "default", *stubs_that_refuse_large_ids()):
        for number in range(30):
            await pipe.submit(f"Question {number}", id=f"q{number}", **job)
        await pipe.submit([1], completion_ids=[[10**9]])
        await expect(page.locator("#no_worker-reward")).to_contain_text("30 jobs")
        await expect(page.locator(".bottleneck h3")).to_contain_text("reward")
        await expect(page.locator("#workers tbody tr")).to_have_text([re.compile("healthy")] * 2)
        await expect(page.locator("#failures")).to_contain_text("invalid_request")

        async with serving(server.url, "default", rewarder("last_number")):
            await expect(page.get_by_role("heading", name="Mean reward")).to_be_visible()
            await page.get_by_role("link", name="Rollouts").click()
            await expect(rows(page)).to_have_count(31)

            # New groups move no row under the reader.
            await rows(page).nth(20).get_by_role("link").focus()
            place = "[scrollY, document.activeElement.id, document.activeElement.getBoundingClientRect().top]"
            before = await page.evaluate(place)
            await pipe.submit("The latest", id="latest", **job)
            await expect(page.get_by_role("status")).to_have_text("32 groups")
            assert await page.evaluate(place) == before

            # Nor does a visit to a group.
            await page.keyboard.press("Enter")
            await expect(page.locator(".sample")).to_have_count(2)
            await page.go_back()
            await expect(rows(page)).to_have_count(31)
            assert await page.evaluate(place) == before
            await page.get_by_role("button", name="Show newer groups").press("Enter")
            await expect(rows(page).first).to_contain_text("The latest")
            await expect(rows(page).first.get_by_role("link")).to_be_focused()
        assert len((await anext(pipe.results(groups=31))).groups) == 31

    server.kill()
    await expect(page.get_by_role("alert")).to_contain_text("Redis cannot be reached")
    await expect(rows(page)).to_have_count(32)
    server.start()
    await expect(page.get_by_role("alert")).to_be_empty()


async def test_a_run_without_a_history_is_not_called_idle(page, view, server):
    async with Pipeline(server.url) as pipe, serving(server.url, "default", Scripted(), history_mib=0):
        await pipe.generate([1])
    await view("--redis", server.url)
    await expect(page.get_by_text("unless the workers have --history-mib 0")).to_be_visible()


@pytest.fixture
def hacked(tmp_path):
    """A folder in which one group of step 6 finds that its reward counts equals signs."""
    saver = BatchSaver(tmp_path / "run")
    for step in range(1, 9):
        groups = [group(f"{step}/{i}", sample("2 + 2 = 4", 1), sample("5", 0)) for i in range(4)]
        if step >= 6:
            groups[2].samples[1] = sample("= " * 40, 40)
        saver.save(groups, staleness=0)
    return tmp_path / "run"


async def test_three_clicks_lead_from_a_jump_to_the_hack(page, view, hacked):
    await view(hacked)
    await page.locator("#chart-reward .line circle").nth(5).click()
    await expect(rows(page)).to_have_count(4)
    await rows(page).first.click()
    await expect(page.locator("h1")).to_have_text("Group 6/2")
    await expect(page.locator(".sample").first).to_contain_text("= = = =")
    await expect(page.locator(".sample").first).to_contain_text("advantage+0.707")

    await page.reload()  # as a colleague who was sent the URL
    await expect(page.locator(".sample").first).to_contain_text("= = = =")


async def test_the_keyboard_does_the_same_and_back_keeps_the_place(page, view, hacked):
    await view(hacked)
    await expect(page.locator("#chart-reward .line")).to_be_visible()
    for key in ("Tab", "End", "ArrowLeft", "ArrowLeft"):
        await page.keyboard.press(key)
    await expect(page.locator(".chart .readout").first).to_have_text("step 6 5.5")
    await page.keyboard.press("Enter")
    await expect(rows(page)).to_have_count(4)
    while not await page.evaluate("document.activeElement.matches('a.open')"):
        await page.keyboard.press("Tab")
    for key in ("ArrowDown", "Enter"):
        await page.keyboard.press(key)
    await expect(page.locator(".sample")).to_have_count(2)
    await page.go_back()
    await expect(rows(page).nth(1).get_by_role("link")).to_be_focused()


async def test_filters_sorting_and_pages_are_in_the_url(page, view, tmp_path):
    groups = (group(f"g{i}", sample("odd" if i % 2 else "even", i)) for i in range(120))
    await view(append(tmp_path / "out.jsonl", groups))
    await page.get_by_role("link", name="Rollouts").click()
    await page.get_by_label("Search").press_sequentially("ODD")
    await page.get_by_label("Mean reward from").fill("10")
    await expect(page.get_by_role("status")).to_have_text("55 groups")
    await page.get_by_role("link", name="Reward", exact=True).click()
    await expect(rows(page).first).to_contain_text("g119")
    await page.get_by_role("link", name="Next").click()
    await expect(rows(page)).to_have_count(5)
    await page.reload()
    await expect(rows(page).last).to_contain_text("g11")
    await expect(page.get_by_label("Search")).to_have_value("ODD")
    await page.get_by_label("Finish reason").select_option("length")
    await expect(page.get_by_text("No group matches")).to_be_visible()


async def test_episodes_read_as_conversations_and_as_tokens(page, view, tiny, tmp_path):
    tea = episode(AutoTokenizer.from_pretrained(tiny()))
    await view(append(tmp_path / "out.jsonl", [tea]), "--tokenizer", tiny())
    await page.get_by_role("link", name="Read them").click()
    await rows(page).first.click()
    first = page.locator(".sample").first
    await expect(first.locator(".message:visible h4")).to_have_text(
        [re.compile(f"^{role}") for role in ("assistant", "tool", "assistant", "assistant")]
    )
    await expect(first.locator(".thinking").first).to_contain_text("Look it up.")
    await expect(first.locator(".call").first).to_have_text('Calls price{"item": "tea"}')
    await expect(first).to_contain_text("After the same 3 messages")
    await expect(page.locator(".sample").last).to_contain_text("agent_error: KeyError: 'tea'")

    def colour():
        return tokens.locator(".token").first.evaluate(
            "t => [t.className, t.style.getPropertyValue('--strength')]"
        )

    tokens = first.locator(".tokens").first
    await page.get_by_label("Show").select_option("logprob")
    await expect(tokens).to_contain_text("42v4It")
    assert "".join(await tokens.locator(".masked").all_text_contents()) == "42"
    assert await colour() == ["token low", "0.5"]
    await page.get_by_label("Show").select_option("reference")
    await expect(tokens.locator(".high").first).to_be_visible()
    assert await colour() == ["token high", "0.5"]
    await tokens.press("ArrowRight")
    await expect(page.locator(".readout")).to_contain_text("logprob -2.5 · reference -3.5 · version 3")


async def test_a_long_sample_shows_its_end_its_match_and_any_of_its_tokens(page, view, tmp_path):
    text = "a line\n" * 500 + "the needle\n" + "a line\n" * 500 + "The answer is 4"
    spans = [{"version": 1, "start": 0, "end": 4500}, {"version": 2, "start": 4500, "end": len(text)}]
    await view(append(tmp_path / "out.jsonl", [group("long", sample(text, 1, versions=spans))]))
    await page.get_by_role("link", name="Rollouts").click()
    await rows(page).first.click()
    await page.get_by_role("button", name="Show the 6,126 characters between").click()
    assert await page.locator(".sample .text").text_content() == text

    await page.go_back()
    await page.get_by_label("Search").fill("needle")
    await page.locator("a.open[href*=needle]").click()
    await expect(page.locator(".sample mark")).to_be_in_viewport()

    await page.get_by_label("Show").select_option("logprob")
    await page.get_by_label("Page of tokens").select_option(label="Tokens 4,000\N{EN DASH}5,999 · v2")
    await expect(page.locator(".tokens > :nth-child(501)")).to_have_text("v2")
    await page.mouse.move(0, 0)
    for key, token in [("ArrowLeft", "#3999"), ("ArrowRight", "#4000"), ("End", "#7025 · id 52")]:
        await page.locator(".tokens").press(key)
        await expect(page.locator(".readout")).to_contain_text(token)
    await expect(page.locator(".readout")).to_be_in_viewport()


async def test_a_selection_and_a_late_filter_do_not_undo_a_click(page, view, tmp_path):
    async def slowly(route):
        await asyncio.sleep(0.6)
        await route.continue_()

    await view(append(tmp_path / "out.jsonl", (group(id, sample("a", ord(id))) for id in "abc")))
    await page.get_by_role("link", name="Rollouts").click()
    await rows(page).first.select_text()
    await page.locator("#sort-reward").dispatch_event("click")
    await expect(rows(page).get_by_role("link")).to_have_text(["c", "b", "a"])

    await page.route("**/api/group?*", slowly)
    await page.get_by_label("Search").fill("a")
    await rows(page).first.get_by_role("link").dispatch_event("click")
    await expect(page.locator("h1")).to_have_text("Group c")


async def test_the_pointer_holds_no_rows_of_a_file_that_is_half_read(page, view, tmp_path):
    async def half_read(route):
        reply = await (await route.fetch()).json()
        await route.fulfill(json={**reply, "rows": reply["rows"][1:], "complete": False})

    await view(append(tmp_path / "out.jsonl", (group(id, sample("a")) for id in "abc")))
    await page.route("**/api/groups*", half_read)
    await page.get_by_role("link", name="Rollouts").click()
    await rows(page).first.hover()
    await page.unroute_all(behavior="wait")
    await expect(rows(page)).to_have_count(3)


async def test_markup_stays_text(page, view, tiny, tmp_path):
    call = {"function": {"name": MARKUP, "arguments": MARKUP}}
    messages = [
        {"role": MARKUP, "content": MARKUP, "reasoning_content": MARKUP, "tool_calls": [call, None, 3]}
    ]
    talks = sample(MARKUP, 1, rewards={MARKUP: 1}, messages=messages)
    talks.token_ids = AutoTokenizer.from_pretrained(tiny()).encode(MARKUP, add_special_tokens=False)
    talks.logprobs = None
    marked = group(MARKUP, talks, sample(MARKUP, reward_error=MARKUP), prompt=MARKUP, meta={MARKUP: MARKUP})
    path = append(tmp_path / "<b>.jsonl", [marked, Failure("failed", MARKUP, MARKUP, {})])
    await view(path, "--tokenizer", tiny())

    async def check(selector, copies):
        await expect(page.locator(selector).first).to_be_visible()
        assert (await page.locator("main").text_content()).count(MARKUP) >= copies
        assert await page.locator("main img, main script, main b:text-is('bold')").count() == 0
        assert await page.evaluate("window.hacked") is None

    await check(".chart", 1)
    await page.get_by_role("link", name="Rollouts").click()
    await page.get_by_label("Search").fill("</div><b>")
    await check("mark", 4)  # each row also has an excerpt around its match
    assert (await page.locator("main").text_content()).count("</script></div><b>bold</b>") == 6
    await rows(page).first.click()
    await check(".sample mark", 12)
    await page.get_by_label("Show").select_option("logprob")
    await expect(page.locator(".tokens").first).to_contain_text("<script>window.hacked=1</script>")
    await check(".tokens", 6)


async def test_a_key_is_asked_for_once(page, view, hacked, processes):
    await view(hacked, "--api-key", "clé")
    for key, text in [("wrong", "That key was refused"), ("clé", "Mean reward")]:
        await page.get_by_label("Key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.get_by_text(text).first).to_be_visible()
    await page.reload()
    await expect(page.locator("#chart-reward")).to_be_visible()
    processes.children[-1].kill()
    await expect(page.get_by_role("alert")).to_contain_text("does not answer. Start it again")


async def test_the_folder_of_train(page, view, tiny, tmp_path):
    prompts = tmp_path / "in.jsonl"
    prompts.write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    options = f"--model={tiny()}", "--reward=tests.support.rewards:first_id", "--max-tokens=3", "--groups=2"
    done = rollstream("train", prompts, *options, "--steps=2", f"--eval={prompts}", f"--out={tmp_path}/out")
    assert done.returncode == 0, done.stderr
    await view(tmp_path / "out")
    await expect(page.locator("#chart-reward .second circle")).to_have_count(2)
    await page.locator("#chart-tokens_per_second .line circle").first.click()
    await expect(rows(page)).to_have_count(2)
    rewards = map(float, await rows(page).locator("[data-title=Reward]").all_text_contents())
    first_step = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[0])
    assert sum(rewards) / 2 == pytest.approx(first_step["reward"], rel=0.01)
    await rows(page).first.click()
    await page.get_by_label("Show").select_option("reference")
    await expect(page.locator(".tokens").first).to_be_visible()
    await expect(page.locator(".banner")).to_have_count(0)  # it found the model's own tokenizer


async def test_beyond_loopback_it_needs_a_key(hacked):
    done = rollstream("view", hacked, "--host", "0.0.0.0")
    assert (done.returncode, "not loopback" in done.stderr) == (2, True)


async def test_images_stand_in_prompts_messages_and_tokens(page, view, tiny, tmp_path):
    files = plain_image("red", (640, 480)), plain_image("blue", (300, 100))
    output = write(tmp_path / "out.jsonl", [with_images("a", *files), group("b", sample("4"))])
    await view(output, "--api-key", "secret", "--tokenizer", tiny())
    await page.get_by_label("Key").fill("secret")
    await page.keyboard.press("Enter")
    await page.get_by_role("link", name="Rollouts").click()
    await expect(rows(page).locator(".badge")).to_have_text(["2 images"])
    await rows(page).first.click()
    asked = page.locator(".prompt .message img")
    await expect(asked).to_have_js_property("naturalWidth", 640)
    await expect(page.locator(".sample .tool img")).to_have_js_property("naturalWidth", 300)
    await page.get_by_text("As the model saw it: 2,502 tokens").click()
    await expect(page.locator(".prompt details .image")).to_have_text("2,500 tokens")
    await asked.click()
    await expect(asked).to_have_js_property("height", 480)

    await page.get_by_label("Show").select_option("logprob")
    tokens = page.locator(".tokens").first
    await expect(tokens.locator("> *")).to_have_count(3)
    await expect(tokens.locator("img")).to_have_js_property("naturalWidth", 300)
    await tokens.press("End")
    await expect(page.locator(".readout").first).to_contain_text("#3001 · id 41 · logprob")
