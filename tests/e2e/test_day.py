"""An admin's day and a researcher's day in Chromium, with an accessibility scan of every page."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.inbox import inbox
from tests.support.waiting import until

MARKUP = "<img src=x onerror=alert(1)>"
PAGES = """
/ /jobs /jobs/2 /jobs/3 /jobs/4 /jobs/2/files /sweeps /sweeps/1 /submit /timeline /accuracy /adapters /reports
/projects /projects/vision /datasets /people /destinations /audit /account /nodes/birch /add-node /login
"""
TRAIN = f"""
import os, sys, gpufleet
print("\\x1b[32mgreen\\x1b[0m", {MARKUP!r}, os.environ["KEY"], sorted(os.listdir()))
print("outer 1\\n\\rinner 1\\x1b[A\\router 2\\n\\rinner 2")
print(*(f"line {{n}}" for n in range(9000)), sep="\\n") if sys.argv[1] == "2" else None
gpufleet.report(step=1, **{{{MARKUP!r}: 1}}, **{{f"m{{n}}": n * int(sys.argv[1]) for n in range(7)}})
open(os.environ["GPUFLEET_OUTPUT_DIR"] + "/<b>page.html", "w").write({MARKUP!r})
assert sys.argv[1] != "2" or os.environ["GPUFLEET_ATTEMPT"] == "2", "two is too many"
"""


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch", "--simulate", "rtx-4090:24564", "--cpus", 4)
    return server


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def send(page, form, **fields):
    for name, value in fields.items():
        field = page.locator(f"#{form} [name='{name}']")
        field.select_option(value) if field.evaluate("one => one.tagName") == "SELECT" else field.fill(value)
    page.locator(f"#{form} button").last.click()


def admins_day(page, hook):
    """Returns the researcher's login link."""
    page.goto("/admin/inventory/node/1/change/")
    page.check("#id_trust_everyone")
    page.click("[name=_save]")
    page.goto("/people")
    send(page, "add-person", username="no name")
    expect(page.locator("#trouble")).to_contain_text("username")
    send(page, "add-person", username="ann")
    expect(page.locator("[data-person=ann]")).to_be_visible()
    link = page.locator("#shown-url code").inner_text()
    page.get_by_role("link", name="Projects").click()
    send(page, "new-project", name="vision")
    send(page, "add-member", username="ann")
    expect(page.locator("#members .files")).to_contain_text("ann")
    send(page, "quota", **{"quota.gpus": "2"})
    expect(page.locator("main")).to_contain_text("Quota: 2 cards")
    page.get_by_role("link", name="Data sets").click()
    send(page, "set-dataset", name="scans", paths="birch = /tmp", description=MARKUP)
    expect(page.locator("#dataset-scans")).to_contain_text(MARKUP)
    page.get_by_role("link", name="Notifications").click()
    send(page, "allow", name="chat", url=hook.url)
    page.get_by_role("button", name="Send a test").click()
    expect(page.locator("#trouble")).to_contain_text("was sent")
    return link


def submit_a_sweep_from_a_folder(page, folder):
    for name, text in {"train.py": TRAIN, ".gitignore": "*.bin", "big.bin": "", f"{'é' * 90}/a": ""}.items():
        write(folder / name, text)
    write(folder / ".git" / "HEAD", "ab" * 20)
    page.get_by_role("link", name="Submit a job").click()
    page.set_input_files("#code-folder", folder)
    expect(page.locator("#code-status")).to_contain_text("Frozen: 3 of 5 files, at commit ababababab.")
    fields = {"command": "python train.py {n}", "name": MARKUP, "project": "vision", "sweep": "n = 1, 2"}
    for name, value in (fields | {"secrets": "KEY", "datasets": "scans", "vram": "4GiB"}).items():
        page.fill(f"#id_{name}", value)
    page.click("#send")


def read_the_results(page):
    expect(page.locator("#counts")).to_have_text("1 succeeded, 1 failed")
    page.get_by_role("link", name="#2").click()
    expect(page.locator("#last-lines")).to_contain_text("two is too many")
    page.get_by_label("Search the log").fill("ONERROR=")
    page.keyboard.press("Enter")
    expect(page.locator("#found-count")).to_have_text("1 line")
    page.locator("#found li button").click()
    expect(page.locator("#log .match")).to_contain_text(f"green {MARKUP} *** ['.gitignore', 'train.py', 'éé")
    expect(page.locator("#log .match span")).to_have_css("color", "rgb(86, 211, 100)")
    expect(page.locator("#log")).to_contain_text("outer 2\ninner 2\nline 0", use_inner_text=True)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#job-state")).to_have_text("Succeeded")
    expect(page.locator("#charts h3").first).to_contain_text(MARKUP)
    page.get_by_label("m6").check()
    expect(page.locator("#charts h3").last).to_have_text("m6 12")
    page.get_by_role("link", name="<b>page.html").click()
    expect(page.locator("#text")).to_have_text(MARKUP)
    with page.expect_download():
        page.get_by_role("link", name="Download").click()


def hold_the_card_and_queue_a_clone_behind_it(page):
    page.goto("/")
    page.get_by_role("link", name="Hold cards").click()
    page.click("#send")
    expect(page.locator("#hold")).to_contain_text("CUDA_VISIBLE_DEVICES=0")
    page.goto("/jobs/1")
    page.get_by_role("link", name="Clone").click()
    page.fill("#id_command", page.input_value("#id_command").replace("train.py 1", "train.py 3"))
    page.click("#send")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#job-state")).to_have_text("Paused")
    send(page, "reprioritise", priority="90")
    expect(page.locator("#trouble")).to_contain_text("yours go up to 50")


def test_an_admin_sets_the_lab_up_and_a_researcher_gets_results_with_markup_staying_text(
    lab, browser, tmp_path
):
    page, dialogs = log_in(browser, lab), []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    with inbox() as hook:
        link = admins_day(page, hook)
        page.context.clear_cookies()
        page.goto(link)
        send(page, "password", new_password1="a long phrase", new_password2="a long phrase")
        send(page, "set-secret", name="KEY", value="hunter2")
        expect(page.locator("#secrets .files")).to_contain_text("KEY")
        send(page, "make-token")
        expect(page.locator("#shown-token code")).to_contain_text("gft_")
        page.get_by_label("chat").check()
        send(page, "wishes")
        expect(page.locator("#trouble")).to_contain_text("Saved")
        submit_a_sweep_from_a_folder(page, tmp_path / "code")
        read_the_results(page)
        until(lambda: any(message["title"].startswith("Sweep 1 ") for message in hook.messages))
    hold_the_card_and_queue_a_clone_behind_it(page)
    problems = [one for one in page.problems if not re.search("status of (422|403)|favicon", one)]
    assert not dialogs + problems, "\n".join(dialogs + problems)
    page.context.close()

    page, found = log_in(browser, lab), []
    for number, path in enumerate(PAGES.split()):
        # A scan is slow, so the pages take turns at the two looks. They share one stylesheet.
        scheme, width = ("dark", 390) if number % 2 else ("light", 1280)
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path)
        expect(page.locator("#connection")).to_have_text("Live")
        found += [f"{path}, {scheme}: {flaw}" for flaw in flaws_of(page)]
    assert not found, "\n".join(found)


def flaws_of(page):
    if page.locator("main img[src=x]").count():
        yield "markup got through"
    for violation in Axe().run(page).response["violations"]:
        if violation["impact"] in ("serious", "critical"):
            first = violation["nodes"][0]
            yield f"{violation['id']}: {first['html']} {first['failureSummary']}"
    page.set_viewport_size({"width": 390, "height": 800})
    until(
        lambda: page.evaluate("document.documentElement.scrollWidth") <= 390, f"{page.url} to fit a phone", 10
    )
