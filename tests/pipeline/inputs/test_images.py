"""Images as users give them: to the client, and in the rows of a file."""

import base64
import io
import json
import os
import random
import struct
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeline import Failure, Group, InvalidRequest, Sampling
from pipeline.cli.flags import PromptFlags
from pipeline.client.evaluation import held_out_jobs
from pipeline.client.jobs import make_job, prompt_digest
from pipeline.inputs.images import ImageSpool
from pipeline.inputs.source import read_row_groups
from pipeline.launch import rollout
from pipeline.protocol import limits
from pipeline.protocol.errors import TooLarge
from pipeline.protocol.image_sources import take_images
from pipeline.protocol.images import check_image, decode_image, image_hash, image_part
from tests.support.processes import rollstream


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def user(*content):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return [{"role": "user", "content": parts}]


def asking(text):
    return [{"role": "user", "content": text}]


RED = saved(Image.new("RGB", (3, 2), "red"))
BLACK = saved(Image.new("RGB", (4, 2)), "BMP")  # it is valid UTF-8
A, B = image_part(image_hash(RED)), image_part(image_hash(BLACK))
EMPTY = {"type": "image"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder of two pictures, inside the working directory."""
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "red.png").write_bytes(RED)
    (folder / "black.bmp").write_bytes(BLACK)
    monkeypatch.chdir(tmp_path)
    return folder


def rows_of(path, records, **flags):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return PromptFlags(**flags).rows(str(path), Sampling(seed=1))


def jobs_of(rows):
    return [row.message if isinstance(row, Failure) else make_job(**row.job) for row in rows]


def test_every_form_of_a_part_gives_the_same_job(folder):
    url = data_url(RED)
    bare = url.partition(",")[2]
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "input_image", "image_url": url, "file_id": None},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": bare}},
        {"type": "image", "base64": base64.encodebytes(RED).decode()},
        {"type": "image", "url": url.rstrip("=")},
        {"type": "image", "path": "data/red.png"},
        *({"type": "image", "image": image} for image in (RED, bare, folder / "red.png", {"bytes": RED})),
        {"type": "image", "image": (folder / "red.png").as_uri()},
    ]
    for part in parts:
        chat = user(part, "What?")
        job = make_job(chat)
        assert (job.prompt, job.image_files) == (user(A, "What?"), {A["sha256"]: RED}), part
        assert chat[0]["content"][0] is part


@pytest.mark.parametrize(
    ("chat", "expected"),
    [
        (asking("Is <image> like <image>?"), user("Is ", A, " like ", B, "?")),
        (user(EMPTY, "<image> is a tag", EMPTY), user(A, "<image> is a tag", B)),
        (user(A, B), user(A, B)),
        (
            [{"role": "system", "content": "Hi."}, *asking("Alike?"), *asking("Well?")],
            [{"role": "system", "content": "Hi."}, *user(A, B, "Alike?"), *asking("Well?")],
        ),
    ],
)
def test_images_beside_a_chat_go_to_their_places(chat, expected):
    job = make_job(chat, images=[RED, BLACK])
    assert (job.prompt, job.image_files_of()) == (expected, [RED, BLACK])


@pytest.mark.parametrize("prompt", ["<image>What?", [5, 6], asking("What?")])
def test_prompts_that_differ_only_in_a_picture_are_told_apart(prompt):
    held_out = held_out_jobs([{"prompt": prompt, "images": [file], "id": "a"} for file in (RED, BLACK)], None)
    red, black = (make_job(**job) for job in held_out)
    assert (red.image_files_of(), black.image_files_of()) == ([RED], [BLACK])
    assert prompt_digest(red) != prompt_digest(black)


@pytest.mark.parametrize(
    ("prompt", "images", "words"),
    [
        (asking("<image>"), [RED, RED], "2 given, but the prompt has 1"),
        ("<image><image>", [RED], "1 given, but the prompt has 2"),
        (user(EMPTY), None, "0 given, but the prompt has 1"),
        (user({"type": "image", "image": RED}), [RED], "1 given, but the prompt has 0"),
        (user({**EMPTY, "index": 1}, {**EMPTY, "index": 0}), [RED, BLACK], "index"),
        (user({"type": "input_image", "file_id": "file-1"}), None, "file_id is not supported"),
        (user({"type": "image_url", "image_url": {"url": data_url(RED), "detail": "low"}}), None, "detail"),
        ([1], [{"image": RED, "max_pixels": 9}], "max_pixels is not supported; processor_kwargs"),
        ([1], ["https://example.invalid/a.png"], "never fetched"),
        ([1], [RED, "data/gone.png"], "image 2: cannot read 'data/gone.png': No such file"),
        ([1], ["data"], "not a file"),
        ([1], ["data:image/png;base64,A"], "base64"),
        ([1], [b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n"], "not an image in one of the formats"),
        ([1], [RED[:20]], "cannot be decoded"),
        ([1], [1.5], "not float"),
        ([1], [RED] * (limits.IMAGES + 1), "more than 1,024 images"),
    ],
)
def test_a_bad_image_is_refused_with_its_cause(folder, prompt, images, words):
    with pytest.raises(InvalidRequest, match=words):
        make_job(prompt, images=images)


def claiming(width, height):
    """Return a PNG file whose header states this size. It could not be decoded."""
    header = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


@pytest.mark.filterwarnings("error")
def test_limits_are_checked_from_the_header_and_admit_the_largest_phone(folder):
    phone = claiming(16_320, 12_240)
    assert check_image(phone) == (16_320, 12_240)
    with pytest.raises(TooLarge, match="20,000 x 20,000 pixels"):
        decode_image(claiming(20_000, 20_000))
    with pytest.raises(TooLarge, match="pixels in all"):
        make_job([1], images=[phone] * 6)
    os.truncate(folder / "red.png", limits.IMAGE_BYTES + 1)
    with pytest.raises(TooLarge, match="the limit is 128 MiB"):
        make_job([1], images=[folder / "red.png"])
    with pytest.raises(InvalidRequest, match="cannot be decoded"):
        decode_image(claiming(3, 200)[:50])


def test_without_a_folder_no_path_is_opened(folder):
    with pytest.raises(InvalidRequest, match="no path is opened"):
        take_images(user({"type": "image", "path": str(folder / "red.png")}), folder=None)


def test_a_message_must_list_the_images_of_its_chat():
    with pytest.raises(InvalidRequest, match="image_hashes"):
        Group.checked(id="a", prompt=user(A, B), image_hashes=[B["sha256"], A["sha256"]])


def pictures_as_people_have_them():
    noise = Image.frombytes("RGBA", (12, 8), random.Random(0).randbytes(12 * 8 * 4))
    turned = Image.Exif()
    turned[274] = 6
    rgb = noise.convert("RGB")
    return {
        "turned.jpg": saved(rgb, "JPEG", exif=turned),
        "turned.png": saved(noise, exif=turned),
        "turned.tiff": saved(rgb, "TIFF", exif=turned),
        "palette.png": saved(rgb.quantize(8), transparency=0),
        "frames.gif": saved(rgb, "GIF", save_all=True, append_images=[rgb.rotate(180)]),
        "grey.png": saved(noise.convert("LA")),
        "bits.png": saved(noise.convert("1")),
        "deep.png": saved(Image.frombytes("I;16", (12, 8), noise.tobytes())),
        "print.jpg": saved(rgb.convert("CMYK"), "JPEG"),
        "clear.webp": saved(noise, "WEBP"),
        "new.avif": saved(rgb, "AVIF"),
    }


@pytest.mark.slow
def test_each_form_gives_the_pixels_that_a_processor_gives_for_it(tmp_path):
    import datasets
    from transformers import CLIPImageProcessorPil

    processor = CLIPImageProcessorPil(do_resize=False, do_center_crop=False)

    def pixels(image):
        return processor(images=image, return_tensors="np").pixel_values.tolist()

    for name, file in pictures_as_people_have_them().items():
        path = tmp_path / name
        path.write_bytes(file)
        cell = {"bytes": file, "path": name}
        ours = make_job([1], images=[path, Image.open(io.BytesIO(file)), cell]).images
        theirs = [str(path), Image.open(io.BytesIO(file)), datasets.Image().decode_example(cell)]
        assert [*map(pixels, ours)] == [*map(pixels, theirs)], name


def test_rows_of_both_layouts_give_the_same_jobs_from_jsonl_and_parquet(folder):
    prompts = [asking("Alike?"), asking("<image><image>Alike?"), asking("No picture.")]

    def table(*images):
        cells = [list(images), list(images), []]
        return [
            {"prompt": one, "images": cell, "answer": "no"} for one, cell in zip(prompts, cells, strict=True)
        ]

    embedded = [{"bytes": file, "path": "gone.png"} for file in (RED, BLACK)]
    for name, records in [
        ("in.jsonl", table("red.png", "data/black.bmp")),  # from the file, and from the working directory
        ("in.jsonl", table({"image": data_url(RED)}, {"bytes": None, "path": "black.bmp"})),
        ("in.parquet", table(*embedded)),
        ("in.parquet", table(RED, BLACK)),
    ]:
        jobs = jobs_of(rows_of(folder / name, records))
        assert [job.prompt for job in jobs] == [user(A, B, "Alike?"), user(A, B, "Alike?"), prompts[2]]
        assert [job.meta for job in jobs] == [{"answer": "no"}] * 3


def test_parts_in_a_struct_and_cells_of_a_table_are_read(folder):
    (folder.parent / "red.png").write_bytes(BLACK)  # the one beside the file goes first
    records = [
        {"prompt": user(EMPTY, "What?"), "image": {"bytes": RED, "path": None}},
        {
            "prompt": user({"type": "image", "image": "red.png"}, "What?"),
            "image": {"bytes": None, "path": None},
        },
    ]
    assert [job.prompt for job in jobs_of(rows_of(folder / "in.parquet", records))] == [user(A, "What?")] * 2
    (folder / "in.csv").write_text('Question,Images\nWhat?,red.png\nWhat?,"[""red.png"", ""black.bmp""]"\n')
    jobs = jobs_of(PromptFlags(chat=True).rows(str(folder / "in.csv"), Sampling()))
    assert [job.prompt for job in jobs] == [user(A, "What?"), user(A, B, "What?")]


def test_a_missing_picture_fails_its_own_row_and_no_picture_is_read_before_its_job(folder):
    records = [{"prompt": asking("What?"), "image": name} for name in ("gone.png", "red.png")]
    missing, row = rows_of(folder / "in.jsonl", records)
    assert missing.message.startswith(f"line 1: image: cannot read '{folder}/gone.png': No such file")
    (folder / "red.png").write_bytes(BLACK)
    assert make_job(**row.job).image_files_of() == [BLACK]


def test_a_rows_processor_kwargs_go_over_the_flags_and_need_no_chat(folder):
    records = [{"prompt": "<image>It is", "image": "red.png", "processor_kwargs": {"b": 2}}]
    [job] = jobs_of(rows_of(folder / "in.jsonl", records, processor_kwargs='{"a": 1, "b": 1}'))
    assert (job.prompt, job.processor_kwargs) == ("<image>It is", {"a": 1, "b": 2})


def test_large_rows_are_read_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.inputs.source._BATCH_BYTES", 50_000)
    rows = [{"prompt": "a", "image": random.Random(seed).randbytes(20_000)} for seed in range(6)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    assert [*map(len, read_row_groups(tmp_path / "in.parquet"))] == [2, 2, 2]
    assert next(read_row_groups(tmp_path / "in.parquet", without=["image"]))[0] == {"prompt": "a"}


async def test_the_images_of_rows_in_flight_are_bounded(folder, monkeypatch):
    monkeypatch.setattr(rollout, "_MAX_IMAGE_BYTES_IN_FLIGHT", 2 * len(RED))
    rows = rows_of(folder / "in.jsonl", [{"prompt": asking("What?"), "image": "red.png"}] * 9)
    done, held = [], []

    def counted():
        for number, row in enumerate(rows):
            held.append(number - len(done))
            yield row

    async def run_row(row):
        return row

    await rollout._run_all(run_row, counted(), lambda row, _: done.append(row))
    assert (len(done), max(held)) == (9, 2)


def test_kept_jobs_hold_no_image_and_their_fingerprint_follows_the_pictures(folder):
    inline = {"type": "image_url", "image_url": data_url(BLACK)}
    records = [
        {"prompt": user(inline, EMPTY), "image": "red.png"},
        {"prompt_ids": [1], "images": [data_url(RED), data_url(BLACK)]},
        {"prompt": asking("What?"), "image": "red.png"},
    ]
    rows = rows_of(folder / "in.jsonl", records)

    def keep():
        spool = ImageSpool()
        return [spool.keep(row.job, make_job(**row.job)) for row in rows], spool.fingerprint("input")

    kept, fingerprint = keep()
    assert [make_job(**job) for job in kept] == jobs_of(rows)
    assert "base64" not in repr(kept)
    assert "PNG" not in repr(kept)
    assert keep()[1] == fingerprint
    (folder / "red.png").write_bytes(BLACK)
    assert keep()[1] != fingerprint
    assert ImageSpool().fingerprint("input") == "input"


@pytest.mark.slow
def test_a_run_goes_on_once_a_picture_is_mended_but_not_once_one_is_replaced(folder):
    (folder / "later.png").write_text("<html>Not found</html>")
    rows_of(
        folder / "in.jsonl", [{"prompt": asking("What?"), "image": name} for name in ("red.png", "later.png")]
    )
    output = folder.parent / "out.jsonl"
    command = "run", folder / "in.jsonl", "-o", output, "--model=stub", "--engine=stub", "--max-tokens=2"
    first = rollstream(*command)
    assert "2 rows (1 failed)" in first.stderr
    assert "later.png': it is not an image" in first.stderr

    (folder / "later.png").write_bytes(BLACK)
    assert rollstream(*command, "--retry-failed").returncode == 0
    prompts = [json.loads(line)["prompt"] for line in output.read_text().splitlines()]
    assert prompts == [user(A, "What?"), user(B, "What?")]

    (folder / "red.png").write_bytes(BLACK)
    assert "was begun with another image in line 1" in rollstream(*command).stderr
