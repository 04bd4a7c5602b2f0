"""The view of one group, in headless Chromium."""

import json
import re

import pytest
from playwright.async_api import expect

from pipeline import Group, Sample, Sampling
from pipeline.inputs.vocabulary import load_vocabulary
from tests.support.viewer import IN_CHROMIUM, append, branching_episode, group, rows, sample

pytestmark = IN_CHROMIUM


@pytest.fixture
def show(page, view, tmp_path):
    async def open_group(one):
        await view(append(tmp_path / "out.jsonl", [one]), at="#/groups")
        await rows(page).first.click()
        await expect(page.locator(".sample").first).to_be_visible()

    return open_group


async def test_values_are_shown_as_the_file_has_them(page, show):
    meta = {
        "choices": [{"label": "A", "text": "12"}, {"label": "B", "text": "34"}],
        "answer": 15511210043330985984000000,
        "2": [1.0, 0.30000000000000004, None],
        "1": "",
    }
    call = {"function": {"name": "check", "arguments": {"n": 2**53 + 1}}}
    samples = [sample("a", reward, rewards={"part": reward}) for reward in (100.4, 100.1, 99.96)]
    samples[0].reply = {"content": meta["choices"], "tool_calls": [call]}
    await show(group("g", *samples, meta=meta, sampling=Sampling(seed=2**62 + 1)))
    await expect(page.locator(".long .fields dd")).to_have_text([json.dumps(one) for one in meta.values()])
    await expect(page.locator("details .fields")).to_contain_text("seed4611686018427387905")
    await expect(page.locator(".message .text")).to_have_text(
        [json.dumps(meta["choices"]), '{"n": 9007199254740993}']
    )
    await expect(page.locator(".figures div:first-child dd")).to_have_text(["100.4", "100.1", "99.96"])
    await expect(page.locator(".parts")).to_have_text(["part 100.4", "part 100.1", "part 99.96"])


async def test_an_episode_says_what_was_sampled_what_has_loss_and_of_which_version(page, show):
    await show(branching_episode())
    await expect(page.locator(".branch, .sample .assistant h4")).to_have_text(
        [
            "The main sequence v4 loss on 7 tokens",
            "assistant sampled by v3 in branch 1 · no loss here",
            "assistant sampled by v4 · loss on 7 tokens · 2 forced",
            "Branch 1 v3 loss on 6 tokens",
            "assistant sampled by v3 · loss on 1 token",
            "assistant written by the agent · no loss",
            "assistant sampled by v3 · loss on 5 tokens",
        ]
    )
    await page.get_by_role("button", name=re.compile("^Version change")).click()
    await expect(page.locator(".readout")).to_contain_text("version 4")
    await expect(page.locator(".tokens .version")).to_have_text(["v4", "v3"])
    assert "".join(await page.locator(".tokens .forced").all_text_contents()) == "ur"
    assert "".join(await page.locator(".tokens .low").all_text_contents()) == "Yo moveenorth"


async def test_forced_tokens_are_marked(page, show):
    thought = sample("a</t>b", loss_mask=[1, 0, 0, 0, 0, 1], logprobs=[-1, -9, -9, -9, -9, -2])
    await show(group("g", thought, sampling=Sampling(thinking_budget=1)))
    await expect(page.locator(".sample h3")).to_contain_text("4 forced tokens, no loss")
    await page.keyboard.press("l")
    await expect(page.locator(".readout")).to_contain_text("#5 · id 98 · logprob -2")
    await page.keyboard.press("ArrowLeft")
    await expect(page.locator(".readout")).to_contain_text("#4 · id 62 · forced, no loss")


@pytest.mark.parametrize(
    "page", [{"has_touch": True, "viewport": {"width": 390, "height": 700}}], indirect=True
)
async def test_a_tap_reads_a_token_and_part_of_a_character_shows_its_bytes(page, show):
    await show(group("g", sample("5 €")))
    await page.get_by_label("Show").select_option("logprob")
    part = page.locator(".tokens .token").nth(2)
    assert await part.evaluate("token => getComputedStyle(token, '::before').content") == '"e2"'
    await part.tap()
    await expect(page.locator(".readout")).to_contain_text("bytes e2 #2 · id 226 · logprob -0.5")
    await expect(page.locator(".readout")).to_be_in_viewport(ratio=1)
    await expect(page.locator(".tokens")).to_have_text("5 €")


async def test_tokens_show_their_true_text_or_their_ids_and_a_notice(page, view, tiny, tmp_path):
    text, ours = "It costs 42.", load_vocabulary(tiny()).fingerprint
    groups = [
        group("stub", sample(text)),
        group("regraded", sample(text), tokenizer=ours),  # the stub's bytes, which a reference has scored
        group("other", Sample(token_ids=[300, 301], text=text), tokenizer="another"),
    ]
    await view(append(tmp_path / "out.jsonl", groups), "--tokenizer", tiny(), at="#/groups")
    expected = [(text, []), (text, []), ("300 301", [re.compile("another tokenizer")])]
    for number, (shown, notices) in enumerate(expected):
        await rows(page).nth(number).click()
        await page.get_by_label("Show").select_option("logprob")
        await expect(page.locator(".tokens")).to_have_text(shown)
        await expect(page.locator(".group .banner")).to_have_text(notices)
        await page.go_back()


async def test_code_in_an_arabic_sample_runs_left_to_right(page, show):
    await show(group("g", sample("مرحبا `-y;` بك\nf(x);\n```\n'نعم': 1,\n```")))
    lefts = await page.locator(".sample .text").evaluate(
        """element => {
            const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), lefts = [];
            for (let node; (node = nodes.nextNode()); )
                for (let at = 0; at < node.length; at++) {
                    const range = new Range();
                    range.setStart(node, at), range.setEnd(node, at + 1);
                    lefts.push(range.getBoundingClientRect().left);
                }
            return lefts;
        }"""
    )
    text = await page.locator(".sample .text").text_content()
    for left, right in [("بك", "مرحبا"), ("-", "y"), ("y", ";`"), ("f", ";\n"), ("'", ",")]:
        assert lefts[text.index(left)] < lefts[text.index(right)], (left, right)


async def test_the_best_and_the_worst_stand_side_by_side(page, show):
    await show(group("g", *(sample("a", reward) for reward in (2, -1, None, 3, 0))))
    await page.get_by_role("button", name="Best and worst").click()
    await page.reload()
    await expect(page.locator(".sample h3")).to_have_text(["Sample 3best", "Sample 1worst"])
    best, worst = [await card.bounding_box() for card in await page.locator(".sample").all()]
    assert best["y"] == worst["y"]
    await page.get_by_role("button", name="Best and worst", pressed=True).press("Enter")
    await expect(page.locator(".sample")).to_have_count(5)


async def test_jumps_in_a_group_of_16_samples_of_32000_tokens(page, show):
    samples = [sample("a short line...\n" * 2000, -index) for index in range(16)]
    samples[15].logprobs[31_000], samples[2].logprobs[7] = -20, -19
    spans = [{"version": 1, "start": 0, "end": 20_001}, {"version": 2, "start": 20_001, "end": 32_000}]
    samples[9] = sample(samples[9].text[:-6] + "needle", -9, versions=spans)
    samples[14] = sample("a short line...\n" * 999 + "the Needle", -14)
    await show(group("g", *samples))

    async def is_at(text):
        await expect(page.locator(".readout")).to_contain_text(re.compile(text))
        await expect(page.locator(".token.current")).to_be_in_viewport()

    await page.get_by_role("button", name=re.compile("^Least likely")).click()
    await is_at("Sample 15 .* #31000 .* logprob -20")
    for key, text in [
        ("l", "Sample 2 .* #7 "),
        ("Shift+L", "#31000"),
        ("v", "Sample 9 .* #20001 .* version 2"),
    ]:
        await page.keyboard.press(key)
        await is_at(text)
    await page.reload()
    await is_at("#20001")
    assert await page.locator(".tokens .token").count() <= 16 * 2000

    await page.get_by_label("Find").fill("needle")
    await page.keyboard.press("Enter")
    match = page.locator("mark.current")
    await expect(match).to_be_in_viewport()
    await page.get_by_role("button", name=re.compile("^Match1.2")).click()
    await expect(match).to_have_text("Needle")
    await page.reload()
    await expect(match).to_be_in_viewport()
    await page.keyboard.press("n")
    await expect(match).to_have_text("needle")


async def test_a_link_from_the_table_marks_its_sample_and_one_without_tokens_says_so(page, show):
    graded = [Sample(text="a\n" * 40, reward=-index) for index in range(12)]
    await show(Group(id="g", prompt="?", samples=graded))
    await page.goto(f"{page.url}&sample=11")
    await page.reload()
    await expect(page.locator(".sample[aria-current] h3")).to_have_text("Sample 11")
    await expect(page.locator(".sample[aria-current]")).to_be_in_viewport()
    await page.get_by_label("Show").select_option("logprob")
    await expect(page.locator(".sample").first).to_contain_text("This sample has no tokens.")
