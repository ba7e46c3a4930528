"""The HTML transcript in Chromium, opened as a local file."""

import json
import shutil

import pytest
from meeteval.io import SegLST
from playwright.sync_api import sync_playwright

from jointnet.inference.transcript_page import render_html
from tests.helpers import load_speech, write_wav

pytestmark = pytest.mark.slow

BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = """</script><b title="'">Zoë & co</b>"""
SEGMENTS = [
    {
        "session_id": "talk #1",
        "speaker": speaker,
        "start_time": 2 * index,
        "end_time": 2 * index + 1.5,
        "words": words,
        "azimuth": None,
        "audio": f"talk #1.speaker{index}.wav",
        "timed_words": [],
    }
    for index, (speaker, words) in enumerate([("speaker0", "one"), (MARKUP, MARKUP), ("speaker2", "three")])
]


@pytest.fixture
def page(tmp_path):
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    path = tmp_path / "talk.html"
    path.write_text(render_html("talk #1", 6, SEGMENTS, {}), "utf-8")
    write_wav(tmp_path / SEGMENTS[2]["audio"], 0.05 * load_speech(0, 6), subtype="PCM_16")
    script_errors = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS).new_page(offline=True)
        page.on("pageerror", lambda error: script_errors.append(error))
        page.goto(path.as_uri())
        yield page
    assert script_errors == []


def list_lane_positions(page):
    return [lane.bounding_box()["y"] for lane in page.locator("#lanes g path").all()]


def test_page_without_azimuths_shows_lanes_and_plays_a_segment(page):
    assert page.locator("#azimuths").count() == 0
    assert page.locator("#lanes .name").all_text_contents() == ["speaker0", MARKUP, "speaker2"]
    assert len(set(list_lane_positions(page))) == 3
    page.get_by_role("button", name="00:00:04").click()
    page.wait_for_function("document.querySelectorAll('audio')[2].currentTime > 4")


def test_page_renames_merges_and_saves_seglst(page):
    new_name = f"<i>{MARKUP}"
    for label in ("speaker0", "speaker2"):
        page.get_by_label(f"Name of {label}").fill(new_name)
    page.locator("input").nth(1).fill(" ")
    expected_names = [new_name, MARKUP, new_name]
    assert page.locator("table .name").all_text_contents() == expected_names
    assert page.locator("b, i").count() == 0
    assert page.locator("#speaker-count").text_content() == "2 speakers"
    first, second, third = list_lane_positions(page)
    assert first == third != second
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").click()
    assert download.value.suggested_filename == "talk #1.corrected.json"
    text = download.value.path().read_text("utf-8")
    assert json.loads(text) == [
        segment | {"speaker": name} for segment, name in zip(SEGMENTS, expected_names, strict=True)
    ]
    assert SegLST.parse(text).unique("speaker") == set(expected_names)
