"""Each state of the page in Chromium, at a phone's width and a desktop's. Screenshots go to each test's `tmp_path`."""

import csv
import io
import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError
from playwright.sync_api import expect, sync_playwright

from diffusers_provenance import Attribution, Match, OutputMatch, Registries

from ..helpers.app_process import launch_in_process
from ..helpers.cli import run_cli
from ..helpers.images import create_photo
from ..helpers.uploads import CONCEPT_URL, MARKUP_NAME, NAMES

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
expect.set_options(timeout=60_000)

WIDTHS = (360, 1280)
FIND_LAYOUT_FAULTS = Path(__file__).with_name("layout_faults.js").read_text()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        loopback_only = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=loopback_only)


def open_page(browser, url):
    page = browser.new_page(viewport={"width": WIDTHS[0], "height": 740})
    page.goto(url)
    expect(page.locator("input[type=file]").first).to_be_attached()
    return page


@pytest.fixture(scope="module")
def shared_page(app, browser):
    return open_page(browser, app.url)


@pytest.fixture
def page(shared_page):
    shared_page.set_viewport_size({"width": WIDTHS[0], "height": 740})
    return shared_page


@pytest.fixture
def upload(app, page):
    def upload_files(*names):
        """Return the cards. Selecting files clears the earlier ones at once."""
        page.set_input_files("input[type=file]", [app.directory / name for name in names])
        expect(cards := page.locator(".result:has(.name)")).to_contain_text([Path(name).name for name in names])
        expect(page.locator("#results :is(h2, h3)").first).to_be_in_viewport()
        return cards

    page.locator("#clear").click()
    expect(page.locator(".result")).to_have_count(0)
    return upload_files


@pytest.fixture
def assert_readable(tmp_path):
    def check_each_width(page, name="page"):
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": 740})
            with suppress(PlaywrightTimeoutError):  # transitions end first; the assertion lists the faults
                page.wait_for_function(f"!({FIND_LAYOUT_FAULTS})().length", polling=200)
            page.screenshot(path=tmp_path / f"{name}-{width}.jpg", full_page=True)
            assert page.evaluate(FIND_LAYOUT_FAULTS) == [], width

    return check_each_width


@pytest.fixture
def set_result(monkeypatch):
    def set_attribution(concepts, **fields):
        result = Attribution("attributed" if concepts else "model-only", "acme/v1", 1e-20, concepts, **fields)
        monkeypatch.setattr(Registries, "attribute", lambda *_, **__: result)

    return set_attribution


def download_file(page, link):
    with page.expect_download() as download:
        link.click()
    return Path(download.value.path())


def get_box_fractions(page, tolerance=0.01):
    """The left, top, width and height of each box, relative to the image."""
    # One evaluation reads all of them, since the page may still be scrolling to the result.
    image, *boxes = page.evaluate(
        "['.annotated img', '.box'].flatMap(x => [...document.querySelectorAll(x)])"
        ".map(element => element.getBoundingClientRect().toJSON())"
    )
    origin, size = (image["x"], image["y"], 0, 0), (image["width"], image["height"]) * 2
    rows = [[box[key] for key in ("x", "y", "width", "height")] for box in boxes]
    fractions = [[(x - a) / b for x, a, b in zip(row, origin, size, strict=True)] for row in rows]
    return [pytest.approx(row, abs=tolerance) for row in fractions]


def test_the_empty_page_names_its_models_formats_and_limits(page, assert_readable):
    expect(page.locator("#models li")).to_contain_text(["acme/v1: images", "acme/music: audio"])
    expect(page.get_by_role("alert").filter(has_text="not being checked")).to_contain_text("missing")
    expect(page.locator("#formats dd")).to_contain_text(["HEIC", "FLAC", "WEBM"])
    expect(page.locator("#guide")).to_contain_text("It does not mean that a person made the file")
    assert not page.locator("#demo-note").count()
    assert_readable(page)


def test_a_batch_starts_with_a_summary_and_the_downloads(page, upload, assert_readable):
    cards = upload("0.png", "unmarked.jpg", "corrupt.png", "huge.png", "song.mp3", "mismatch.jpg")
    expected = [MARKUP_NAME, "No watermark found", "Could not be checked", "limit of 50 MB", "0 to 6 s", "DISAGREES"]
    expect(cards).to_contain_text(expected)
    expect(cards.nth(1)).to_contain_text("These models were not checked: missing")
    assert (page.title(), page.locator("img[src=x]").count()) == ("Provenance check", 0)
    summary = page.locator("#results section").first
    expected = ["3 with a watermark", "1 with no watermark", "2 could not", "1 with invalid or conflicting"]
    expect(summary.locator("li")).to_contain_text(expected)
    table = download_file(page, summary.get_by_text("Download CSV")).read_text(encoding="utf-8-sig")
    rows = {row["file"]: row for row in csv.DictReader(io.StringIO(table))}
    assert (rows["0.png"]["owner"], rows["song.mp3"]["spans"]) == ("'=Owner", "0 to 6 s")
    assert (rows["song.mp3"]["output_status"], rows["song.mp3"]["output_id"]) == ("matched", "")
    assert "DISAGREES with the watermark" in rows["mismatch.jpg"]["credentials"]
    assert rows["unmarked.jpg"]["unchecked_models"] == "missing"
    assert_readable(page)


def test_a_logged_output_is_named_and_a_copied_watermark_is_flagged(app, page, upload, assert_readable):
    cards = upload("2.png", "copied.png")
    expect(cards).to_contain_text([f"Matches output {app.record.id}", "Matches no recorded output"])
    assert app.record.id not in cards.nth(1).inner_html()
    for text in ("=Owner", "CC BY 4.0"):
        expect(cards.first.get_by_role("link", name=text)).to_have_attribute("href", CONCEPT_URL)
    signed_result = download_file(page, cards.first.get_by_text("Download signed result"))
    anchors = ["--trust-anchors", app.directory / "root.pem"]
    assert run_cli("verify", signed_result, app.directory / "2.png", *anchors) == 0
    assert run_cli("verify", signed_result, app.directory / "copied.png", *anchors) != 0
    assert_readable(page)


def test_a_video_shows_the_models_of_its_frames_and_its_soundtrack(app, page, upload, assert_readable):
    card = upload("film.mkv")
    for text in ("acme/v1", NAMES[3], "acme/music", "Matches an output that the provider recorded"):
        expect(card).to_contain_text(text)
    expect(card.locator(".timeline")).to_contain_text(["0 to 6 s"] * 2)
    expect(card.locator(".thumbnail")).to_be_visible()
    assert not any(text in page.content() for text in ("Hidden Owner", app.song_record.id))
    assert_readable(page)


def test_a_weak_candidate_is_not_named(page, upload, set_result, assert_readable):
    set_result([], candidates=(Match("weak candidate", 1e-4),))
    expect(card := upload("1.png")).to_contain_text("No concept can be named")
    card.get_by_text("Evidence and key").click()
    expect(card.locator(".evidence")).to_have_text("Any concept: not detected")
    document = download_file(page, page.get_by_text("Download JSON")).read_text()
    assert json.loads(document)[0]["verdict"] == "model-only"
    assert "weak candidate" not in page.content() + document
    assert_readable(page)


def test_short_spans_long_names_and_unsafe_links_stay_readable_text(page, upload, set_result, assert_readable):
    statuses = ("partial", "inconclusive", "not-logged")
    long = Match("W" * 200, 1e-7, "Owner " * 12, None, "javascript:alert(1)", spans=((0, 0.4), (2, 3), (5.6, 6)))
    linked = Match("bo", 1e-10, url=CONCEPT_URL, spans=((3, 4),), outputs=tuple(map(OutputMatch, statuses)))
    set_result([long, linked])
    card = upload("film.mkv")
    card.get_by_text("Evidence and key").click()
    expect(card.locator(".timeline .time")).to_contain_text(["3 to 4 s", "at 0 s", "2 to 3 s", "at 6 s"])
    expect(card).to_contain_text("a false match is under one in a million")  # the bound of the weakest concept
    expect(card.locator(".concept p")).to_contain_text(["Partly matches", "Too short", "Not compared"])
    expect(card.locator(".concept a")).to_have_text([CONCEPT_URL])
    assert_readable(page)


def test_each_cell_of_a_grid_gets_a_labelled_box(page, upload, set_result, assert_readable, tmp_path):
    cells, grid = [(column, row) for row in range(3) for column in range(3)], Image.new("RGB", (384, 384))
    names = [MARKUP_NAME, *(f"customer-{index}" for index in range(2, 9)), "the last customer with a long name"]
    for index, (column, row) in enumerate(cells):
        grid.paste(create_photo(index, (128, 128)), (128 * column, 128 * row))
    grid.save(tmp_path / "grid.png")
    regions = [(128 * column, 128 * row, 128 * column + 128, 128 * row + 128) for column, row in cells]
    set_result([Match(name, 1e-20, regions=(region,)) for name, region in zip(names, regions, strict=True)])
    card = upload(tmp_path / "grid.png")
    expect(card.locator(".label")).to_have_text([f"{index}{name}" for index, name in enumerate(names, 1)])
    expect(card.locator(".concept h4")).to_have_text([f"{index} {name}" for index, name in enumerate(names, 1)])
    assert get_box_fractions(page) == [[column / 3, row / 3, 1 / 3, 1 / 3] for column, row in cells]
    assert_readable(page)
    assert get_box_fractions(page) == [[column / 3, row / 3, 1 / 3, 1 / 3] for column, row in cells]


def test_boxes_follow_the_exif_rotation_and_skip_the_whole_image(page, upload, set_result, assert_readable, tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    create_photo(0, (800, 400)).save(tmp_path / "rotated.jpg", exif=exif)  # displayed as 400 x 800
    full, shared = Match("whole", 1e-20, regions=((0, 0, 400, 800),)), Match("a", 1e-20, regions=((0, 400, 200, 800),))
    set_result([full, shared, replace(shared, name="b"), Match("corner", 1e-20, regions=((380, 0, 410, 20),))])
    card = upload(tmp_path / "rotated.jpg")
    assert card.locator(".annotated img").evaluate("image => [image.naturalWidth, image.naturalHeight]") == [400, 800]
    assert get_box_fractions(page) == [[0, 0.5, 0.5, 0.5], [0, 0.5, 0.5, 0.5], [0.95, 0, 0.05, 0.025]]
    expect(card.locator(".concept").last).to_contain_text("The whole image")
    assert_readable(page)
    set_result([full])
    expect(upload("1.png").locator(".box, .number")).to_have_count(0)


def test_a_refused_batch_and_failed_requests_clear_the_results(app, page, upload, assert_readable):
    def expect_no_results():
        expect(page.locator(".result:has(.name), a[download]")).to_have_count(0)

    upload("1.png")
    page.set_input_files("input[type=file]", [app.directory / "3.png"] * 21)
    expect(page.get_by_text("Send 1 to 20 files at a time; got 21.")).to_be_visible()
    expect_no_results()
    assert_readable(page, "refused")

    upload("1.png")
    page.route("**/gradio_api/queue/join*", lambda route: route.fulfill(status=503, json={"detail": "Full"}), times=1)
    page.set_input_files("input[type=file]", app.directory / "2.png")
    expect(page.locator(".toast-body")).to_be_visible()
    expect_no_results()
    expect(page.locator("#upload")).not_to_contain_text("2.png")
    page.locator("#upload").get_by_text("Click to Upload").click(trial=True)  # no overlay covers it
    assert_readable(page, "busy")

    upload("1.png")
    page.route("**/gradio_api/upload?*", lambda route: route.abort(), times=1)
    transfer = page.evaluate_handle("new DataTransfer()")
    transfer.evaluate("transfer => transfer.items.add(new File(['x'], 'dropped.png'))")
    page.dispatch_event("#upload button", "drop", {"dataTransfer": transfer})
    expect(page.get_by_text("Failed to fetch")).to_be_visible()
    expect_no_results()
    assert_readable(page, "offline")
    page.reload()
    expect(page.locator("#upload input")).to_be_attached()


def test_an_updated_registry_is_used_without_a_restart(app, page, upload, assert_readable, tmp_path):
    directory, backup = app.directory / "images", shutil.copytree(app.directory / "images", tmp_path / "backup")
    fingerprint = json.loads((directory / "codebook.json").read_text())["key_fingerprint"]
    try:
        assert run_cli("update", directory, NAMES[4], "--merge-into", NAMES[5]) == 0
        assert run_cli("update", directory, NAMES[5], "--display-name", "Ana Silva") == 0
        assert run_cli("update", directory, NAMES[6], "--revoke") == 0
        assert run_cli("rotate-key", directory, "--compromised") == 0
        cards = upload("4.png", "6.png")
        expect(cards.first.locator("h4")).to_have_text(f"Ana Silva ({NAMES[5]})")
        expect(cards.first).to_contain_text(f"{NAMES[4]} (merged into this concept)")
        expect(cards.nth(1).locator(".alert")).to_contain_text(["Revoked", "Compromised key"])
        expect(page.locator(".summary .alert li")).to_contain_text(["1 with a revoked", "2 marked with a compromised"])
        cards.first.get_by_text("Evidence and key").click()
        expect(cards.first.get_by_text(fingerprint)).to_be_visible()
        assert_readable(page)
        (directory / "codebook.json").write_text("{")
        expect(upload("6.png")).to_contain_text("Revoked")
        expect(page.locator("#models li").first).to_contain_text("could not be updated")
    finally:
        shutil.copytree(backup, directory, dirs_exist_ok=True)
    expect(upload("4.png").locator("h4")).to_have_text(NAMES[4])


def test_the_demo_says_that_it_knows_only_its_own_keys(app, browser, assert_readable):
    expected = {
        "A watermarked image": ["hills"],
        "Another, cropped": ["towers"],
        "An image without": [],
        "Audio with two": ["drums", "harp"],
    }
    with launch_in_process([]) as demo, open_page(browser, demo.url) as page:
        expect(page.locator("#demo-note")).to_contain_text("knows only its own temporary keys")
        for label, names in expected.items():
            page.get_by_role("button", name=label).click()
            expect(page.locator(".concept h4 bdi")).to_have_text(names)
            expect(page.locator(".result")).to_contain_text("Carries" if names else "knows only its own keys")
        assert_readable(page)


def test_the_regions_of_a_real_collage_are_drawn(app, page, upload, assert_readable, tmp_path):
    collage = Image.new("RGB", (768, 640))
    for index in range(4):
        collage.paste(Image.open(app.directory / f"{index + 1}.png"), (index % 2 * 384, index // 2 * 320))
    collage.save(tmp_path / "collage.png")
    expect(upload(tmp_path / "collage.png").locator(".label bdi")).to_have_text(NAMES[1:5])
    assert get_box_fractions(page, 0.08) == [[index % 2 / 2, index // 2 / 2, 0.5, 0.5] for index in range(4)]
    assert_readable(page)
    expect(upload("1.png").locator(".box")).to_have_count(0)
