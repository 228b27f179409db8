"""`review.html` in Chromium, opened as a file."""

import csv
import io
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from oneflow_face.cli.app import app
from oneflow_face.data.datasets.open import open_images
from oneflow_face.prepare.audit import review

pytestmark = pytest.mark.slow

NAMES = ['=1+1,"Zoë"', "<!--<script>顔", "Wolfeschlegelsteinhausen_Bergerdorff", "007"]
BROKEN_WORDS = r"""
const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
while (texts.nextNode()) {
  for (const word of texts.currentNode.data.matchAll(/[A-Za-z0-9]+/g)) {
    const range = new Range();
    range.setStart(texts.currentNode, word.index);
    range.setEnd(texts.currentNode, word.index + word[0].length);
    if (range.getClientRects().length > 1) broken.push(word[0]);
  }
}
return broken;
"""


@pytest.fixture(scope="module")
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver")
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs Debian's chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (
        "--headless",
        "--no-sandbox",  # The sandbox does not start for root.
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(flag)
    # With a driver's path, Selenium neither downloads one nor reports its use.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Review:
    def __init__(self, browser, out):
        self.browser, self._downloads = browser, out.parent / "downloads"
        where = {"behavior": "allow", "downloadPath": str(self._downloads)}
        browser.execute_cdp_cmd("Browser.setDownloadBehavior", where)
        self.resize(1280)
        browser.get((out / "review.html").as_uri())
        browser.execute_script("localStorage.clear()")
        browser.refresh()

    def resize(self, width):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    def all(self, selector, within=None):
        return (within or self.browser).find_elements("css selector", selector)

    def card(self, title):
        return next(each for each in self.all(".finding") if self.all("h3", each)[0].text == title)

    def click(self, title, action):
        (control,) = self.all(f"[value={action}]", self.card(title))
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", control)
        control.click()

    def press(self, keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(keys).perform()

    def downloaded(self):
        from selenium.webdriver.support.wait import WebDriverWait

        file = self._downloads / "findings.csv"
        # Chromium reserves the name with an empty file.
        WebDriverWait(self.browser, 60, 0.05).until(lambda _: file.exists() and file.stat().st_size)
        saved = file.read_bytes()
        file.unlink()
        assert self.browser.get_log("browser") == []
        return saved


def run(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    return json.loads(result.stdout.splitlines()[-1])


def by_hand(findings, actions):
    """Edit the file as a user would. `actions` has the new one for an image, or else a person."""
    text = findings.read_bytes().decode()
    rows = list(csv.reader(io.StringIO(text)))
    for row in (row for row in rows if row != ["end"]):
        row[1] = actions.get((row[3] or row[2]).removeprefix("'"), row[1])
    csv.writer(edited := io.StringIO(), lineterminator="\n").writerows(rows)
    return edited.getvalue().encode()


@pytest.fixture(scope="module")
def faces(tmp_path_factory, save):
    root = tmp_path_factory.mktemp("data") / "<b>Ann's  $faces"
    for person, name in enumerate([*NAMES, *(f"p{number}" for number in range(4, 12))]):
        for shot in range(5):
            save(root / name / f"{shot}.png", person, shot)
    for name in NAMES:
        shutil.copy(root / name / "1.png", root / name / "9.png")
    save(root / "p4/p5.png", 5, 10)
    for shot in (10, 11):
        save(root / f"twin/{shot}.png", 8, shot)
    return root


@pytest.fixture
def out(faces, hue_model, tmp_path):
    run("audit", faces, tmp_path / "out", "--model", hue_model)
    return tmp_path / "out"


def test_clicks_save_the_file_that_editing_by_hand_gives(chromium, out, tmp_path, monkeypatch):
    page, findings = Review(chromium, out), out / "findings.csv"
    page.all("#save")[0].click()
    assert page.downloaded() == findings.read_bytes()
    actions = {f"{NAMES[0]}/9.png": "keep", "p4/p5.png": "move", "twin": "merge"}
    for title, action in actions.items():
        page.click(title, action)
    assert page.all("#progress")[0].text == "0 undecided, not saved"
    page.all("#save")[0].click()
    saved = page.downloaded()
    assert saved == by_hand(findings, actions) != findings.read_bytes()

    findings.write_bytes(saved)
    monkeypatch.chdir(tmp_path)
    run(*shlex.split(page.all("#command")[0].text)[1:])
    clean = open_images("DEST")
    sizes = {clean.names[label]: size for label, size in enumerate(np.bincount(clean.labels))}
    assert {name: size for name, size in sizes.items() if size != 5} == {
        NAMES[0]: 6,
        "p5": 6,
        "p8": 7,
    }


def test_the_keyboard_alone_will_do(chromium, out):
    page = Review(chromium, out)
    titles = [each.text for each in page.all(".finding h3")]
    assert titles[4:] == ["p4/p5.png", "twin"]
    assert page.all("#progress")[0].text == "1 undecided"
    # Reject two, go back to accept the second, pass one, try to move a copy, and so on.
    page.press("jrrkajmRmas")
    actions = {titles[0]: "keep", titles[3]: "keep", "p4/p5.png": "move", "twin": "merge"}
    assert page.downloaded() == by_hand(out / "findings.csv", actions)


def test_a_second_sitting_keeps_the_choices_of_the_first(chromium, out):
    page = Review(chromium, out)
    page.click("p4/p5.png", "move")
    page.press("s")
    page.downloaded()
    chromium.refresh()
    page.click("twin", "merge")
    page.press("s")
    actions = {"p4/p5.png": "move", "twin": "merge"}
    assert page.downloaded() == by_hand(out / "findings.csv", actions)


def test_findings_that_are_not_shown_are_saved_too(chromium, faces, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MOST_SHOWN", 2)
    monkeypatch.setattr("oneflow_face.prepare.audit.findings._SPREADSHEET_ROWS", 3)
    run("audit", faces, out := tmp_path / "out")
    page = Review(chromium, out)
    titles = [each.text for each in page.all(".finding h3")]
    page.press("jrrs")
    saved = page.downloaded()
    assert saved == by_hand(out / "findings.csv", dict.fromkeys(titles, "keep"))
    assert [line.split(b",")[:2] for line in saved.splitlines()[1:]] == [
        *([b"duplicate", action] for action in (b"keep", b"drop", b"drop", b"keep")),
        [b"end"],
    ]


def test_names_stay_whole_text_at_any_width_and_faces_come_first(chromium, out):
    page = Review(chromium, out)
    assert {f"{name}/9.png" for name in NAMES} <= {each.text for each in page.all("h3")}
    assert (len(page.all("script")), page.all("b")) == (2, [])
    for width in (1280, 360):
        page.resize(width)
        assert chromium.execute_script(BROKEN_WORDS) == []
        assert chromium.execute_script("return document.documentElement.scrollWidth") <= width
        assert page.all("img")[-1].location["y"] < page.all("svg")[0].location["y"]


def test_whole_photos_are_offered_and_the_command_has_the_detector(
    chromium, shared_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("photos/reid").mkdir(parents=True)
    portrait = Image.open(min(shared_data.glob("lfw_photos/people/Tara_Reid/*")))
    for name in ("1", "2"):
        portrait.crop((-150, 0, 250, 150)).save(f"photos/reid/{name}.png")
    run("audit", "photos", "out", "--detector", shared_data / "models/yunet_s_dynamic.onnx")
    page = Review(chromium, tmp_path / "out")
    crop, photo = page.all("img")[:2]
    assert not photo.is_displayed()
    page.press("jw")
    assert photo.size == {"width": 200, "height": 75}
    assert photo.location["y"] == crop.location["y"]
    converted = run(*shlex.split(page.all("#command")[0].text)[1:])
    assert (converted["images"], converted["no_face"]) == (1, 0)
