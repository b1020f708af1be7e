"""Drives a page in Chromium: browser.py FUNCTION PAGE. With $SCREENSHOTS, it saves a screenshot of each view there."""

import json
import os
import shutil
import sys
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

options = webdriver.ChromeOptions()
options.binary_location = shutil.which("chromium")
for flag in [
    "headless",
    "no-sandbox",
    "disable-gpu",
    "disable-dev-shm-usage",
    "disable-background-networking",
    "window-size=1300,1000",
]:
    options.add_argument("--" + flag)
options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
browser = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
page = Path(sys.argv[2]).resolve()


def find_all(selector):
    return browser.find_elements("css selector", selector)


def get_texts(selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)", selector
    )


def wait_until(condition):
    WebDriverWait(browser, 30, 0.02).until(lambda _: condition())


def open_view(name):
    browser.find_element("css selector", "nav").find_element("link text", name).send_keys(Keys.ENTER)
    wait_until(lambda: get_texts("nav [aria-current]") == [name])


def save_screenshot(name):
    if "SCREENSHOTS" in os.environ:
        browser.save_screenshot(f"{os.environ['SCREENSHOTS']}/{page.stem}-{name}.png")


def visit_views():
    names = get_texts("nav a")
    for name in names:
        open_view(name)
        assert find_all("main table, main .card, main .headline"), name
        assert not any(word in get_texts("main")[0] for word in ("undefined", "NaN", "[object")), name
        save_screenshot(name)
    return names


def get_column(name):
    return get_texts(
        f"main section:first-of-type tbody td:nth-child({get_texts('main section:first-of-type th').index(name) + 1})"
    )


def check_navigation():
    assert "Estimated savings" in get_texts(".headline")[0] and find_all("article svg")
    expected = "Findings,Source,Time,Accesses,Objects,Faults,Sharing,Heat maps,Device,Lanes,Counters,Run"
    assert visit_views() == expected.split(",")

    open_view("Accesses")
    heading = next(button for button in find_all("th button") if button.text == "accesses")
    for is_descending in (True, False):
        heading.send_keys(Keys.ENTER)
        counts = [int(text.replace(",", "")) for text in get_column("accesses")]
        assert counts == sorted(counts, reverse=is_descending) and len(set(counts)) > 1
    assert len(find_all("tbody tr")) == 100
    find_all(".more")[0].click()
    assert len(find_all("tbody tr")) == 200
    find_all("input")[0].send_keys("IRREGULAR solver.c:21")
    wait_until(lambda: get_column("line") == ["solver.c:21"])

    find_all("tbody a")[0].send_keys(Keys.ENTER)
    wait_until(lambda: find_all(".selected"))
    browser.refresh()
    assert "x[index[i]]" in get_texts(".selected")[0] and get_texts(".selected .keyword") == ["for"] and get_texts(".selected .heat")[0]
    assert len(find_all(".detail svg")) == 3
    save_screenshot("line")
    browser.back()
    wait_until(lambda: get_texts("nav [aria-current]") == ["Accesses"])

    open_view("Heat maps")
    Select(find_all("select")[0]).select_by_visible_text("CPU time by region")
    wait_until(lambda: get_texts(".map tr:first-child td")[0] == "region")
    open_view("Objects")
    browser.find_element("link text", "x").click()
    wait_until(lambda: get_texts("h2")[0] == "x" and find_all("svg"))

    colors = set()
    for scheme in ("light", "dark"):
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        colors.add(find_all("body")[0].value_of_css_property("background-color"))
    assert len(colors) == 2
    open_view("Findings")
    save_screenshot("dark")


def check_escaping():
    all_text = ""
    for name in get_texts("nav a"):
        open_view(name)
        assert not find_all("img") and len(find_all("script")) == 2, name
        all_text += get_texts("main")[0]
    assert "</script><img src=x onerror=alert(1)>" in all_text and "\x1b" not in all_text


def check_faults():
    visit_views()
    open_view("Findings")
    assert get_texts(".map tr:first-child th") == ["coherence faults", "fetch faults"]
    find_all(".map tr:last-child a")[-1].click()
    wait_until(lambda: "Only region a::b #1, kind fetch." in get_texts("main")[0])
    assert get_column("count") == ["120", "2"]


def check_ranks():
    assert "Ranks" in visit_views()
    open_view("Ranks")
    assert "rank 41" in get_texts(".headline")[0] and find_all("svg") and "41" in get_column("max rank")


def print_timings():
    """Prints the milliseconds to open the page, and those of the slowest view, sort or filter."""
    script = """const timeAction = (action) => { const start = performance.now(); action(); document.body.offsetHeight; return performance.now() - start; };
        const opened = performance.now(), times = [];
        for (const link of document.querySelectorAll("nav a")) {
          times.push(timeAction(() => { history.replaceState(null, "", link.href); dispatchEvent(new Event("hashchange")); }));
          const [button, input] = ["th:last-child button", "input"].map((selector) => document.querySelector(selector));
          if (input) times.push(timeAction(() => button.click()), timeAction(() => { input.value = "77"; input.dispatchEvent(new Event("input")); }));
        }
        return [opened, Math.max(...times)];"""
    print(*browser.execute_script(script))


try:
    browser.get(page.as_uri())
    globals()[sys.argv[1]]()
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = {
        event["params"]["request"]["url"].split("#")[0]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in requests if not url.startswith(("data:", "chrome"))} == {page.as_uri()}, requests
except BaseException:
    print(browser.get_log("browser"), file=sys.stderr)
    raise
finally:
    browser.quit()
