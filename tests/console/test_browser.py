"""`exeat console` in Chromium, beside a real sidecar. Every test also fails on a CSP violation,
an error in a script, or a request to anywhere else."""

import csv
import re
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import orjson
import pytest
from playwright.sync_api import expect, sync_playwright

from broker.acts import record_act
from broker.segments import Segments
from exeat.console.rendering import PLACES
from exeat.runtimes.registry import DEFAULT_RUNTIME, find_runtime
from tests.console.visitors import Agent
from tests.support.fleet import TWO_TEAMS, InProcess
from tests.support.oidc import Provider
from tests.support.programs import program, unavailable, wait_until
from tests.support.serve import Project, Running
from tests.support.upstream import Upstream

pytestmark = pytest.mark.slow

# This takes the place of Playwright's list. Some would draw Chromium's own interface in extra
# processes for each context; others start one more for each page, or call home.
UNWANTED = [
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "SpareRendererForSitePerProcess"),
    *("InitialWebUI", "WebUIReloadButton", "RenderDocument", "PaintHolding", "HttpsUpgrades"),
    *("OptimizationHints", "MediaRouter", "Translate", "DestroyProfileOnBrowserClose"),
]
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--renderer-process-limit=1", "--in-process-gpu", "--disable-software-rasterizer"),
    f"--disable-features={','.join(UNWANTED)}",
]
MARKUP = """"'></a></title><img src=x class=planted><script>alert(1)</script>"""

PATIENCE = 60_000  # milliseconds, for a busy machine
LEFT_TO_RIGHT = """(line) => {
    const text = line.firstChild, range = new Range();
    const lefts = [...text.data].map((_, at) => {
        range.setStart(text, at);
        range.setEnd(text, at + 1);
        return range.getBoundingClientRect().left;
    });
    return lefts.every((left, at) => at === 0 || left > lefts[at - 1]);
}"""

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def world(tmp_path_factory, site, browser):
    project = Project(tmp_path_factory.mktemp("console"), site.config)
    with Running(project, project.command("console")) as console, project.serve("tests") as served:
        agent = Agent(served, "shop.test", site.port)
        assert agent.send("GET", "/basket") == (200, None)
        assert agent.send("GET", "/payroll/all") == (403, "denied_by_rule")
        assert agent.send("GET", "/stray", host="lake.test")[0] == 403
        link = console.wait_for(lambda: re.search(r"(http://\S+)\n", console.log), "a link")[1]
        with closing(browser.new_context()) as context:
            (page := context.new_page()).goto(link)
            url, cookies = page.url.removesuffix("/"), context.storage_state()
        yield SimpleNamespace(project=project, agent=agent, link=link, url=url, cookies=cookies)
        project.exeat("sandbox serve", "--stop")


@contextmanager
def watched(browser, world, **options):
    complaints = []

    def on_request(request):
        if not request.url.startswith(f"{world.url}/"):
            complaints.append(request.url)

    context = browser.new_context(base_url=world.url, storage_state=world.cookies, **options)
    with closing(context):
        context.set_default_timeout(PATIENCE)
        page = context.new_page()
        page.on("request", on_request)
        page.on("console", lambda said: complaints.append(said.text) if said.type == "error" else 0)
        page.on("pageerror", lambda error: complaints.append(error))
        yield page, complaints
    assert complaints == []


@pytest.fixture(scope="module")
def tab(browser, world):
    """Shared, since each new one costs a process. Its clock can be put forward."""
    with watched(browser, world) as (page, complaints):
        page.clock.install()
        yield page, complaints


@pytest.fixture
def page(tab):
    page, complaints = tab
    page.set_viewport_size({"width": 1280, "height": 720})
    yield page
    said, complaints[:] = complaints[:], []
    assert said == []


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def test_the_link_is_spent_and_its_cookie_goes_to_no_other_server(browser, world):
    with Upstream() as other, closing(browser.new_context(storage_state=world.cookies)) as context:
        (page := context.new_page()).goto(world.link)
        expect(page.get_by_role("alert")).to_contain_text("this link has been used")
        page.goto(f"http://127.0.0.1:{other.port}/")
        assert other.requests
        assert world.cookies["cookies"][0]["value"].encode() not in other.received


def test_a_person_signs_in_to_a_broker_at_their_provider_and_out_again(browser, tmp_path):
    roles = [{"role": "auditor", "teams": ["web"], "users": ["ops@example.com"]}]
    with Provider() as provider:
        config = TWO_TEAMS | {"service": {"oidc": provider.config}, "roles": roles}
        with (
            InProcess(tmp_path, config) as fleet,
            closing(browser.new_context(ignore_https_errors=True)) as context,
        ):
            (page := context.new_page()).goto(f"{fleet.url}/secrets?since=30d")
            press(page, "Continue with single sign-on", "link")
            expect(page).to_have_url(f"{fleet.url}/secrets?since=30d")
            expect(page.locator(".me")).to_contain_text("ops@example.com")
            press(page, "Sign out")
            page.get_by_label("API token").fill(fleet.token("approver"))
            press(page, "Sign in with a token")
            expect(page.get_by_role("heading", level=1)).to_have_text("Approvals")


def test_filters_live_in_the_url_and_lead_to_one_decision_whole(page):
    page.goto("/log")
    expect(page.locator("tbody")).to_contain_text("/basket")
    page.get_by_label("Host").fill("shop.test")
    page.get_by_label("Decision").select_option("deny")
    press(page, "Filter")
    expect(page).to_have_url("/log?host=shop.test&decision=deny")
    page.reload()
    expect(page.get_by_label("Host")).to_have_value("shop.test")
    expect(page.locator("tbody")).not_to_contain_text(re.compile("/basket|/stray"))
    page.get_by_role("link", name="/payroll/all").click()
    expect(page.locator(".chain li")).to_contain_text(["web matched deny[0]", "web/tests"])

    page.goto("/log?path=/basket")
    page.get_by_role("link", name="/basket").first.click()
    expect(page.get_by_role("row", name="shop")).to_contain_text("file:")
    assert "the-real-key" not in page.content()


def test_the_log_follows_its_filter_until_it_is_paused(page, world):
    page.goto("/log?path=/fresh")
    expect(page.get_by_text("No request matches")).to_be_visible()
    world.agent.send("GET", "/other")
    world.agent.send("GET", "/fresh")
    page.clock.fast_forward(2000)
    expect(page.locator("tbody tr")).to_contain_text(["/fresh"])
    expect(page.locator("tbody tr")).to_have_count(1)

    press(page, "Live")
    page.evaluate("() => { window.fetch = () => { window.asked = true; }; }")
    page.clock.run_for(10_000)
    assert page.evaluate("() => window.asked") is None


def test_a_held_request_leaves_when_it_is_approved(page, world, site):
    page.goto("/approvals")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    transfer = "from \u05d0 100 to \u05d1, 200 300"  # letters alone can reorder a line
    request = world.agent.begin("DELETE", "/orders/7", f"{MARKUP}\u202eok\n{transfer}".encode())
    press(page, "Review", "link")
    expect(page.locator(".payload bdi")).to_have_text([f"{MARKUP}\\u202eok", transfer])
    assert page.locator(".payload bdi").last.evaluate(LEFT_TO_RIGHT)
    expect(page.get_by_role("heading", name="Body")).to_contain_text("2 lines")

    # A double click on Review ends on whatever this page has in its place.
    page.evaluate("addEventListener('submit', () => (window.sent = true))")
    page.get_by_role("button", name="Approve").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.evaluate("window.sent") is None
    assert b"DELETE" not in site.received
    press(page, "Approve")
    expect(page.get_by_role("status")).to_have_text("The request was approved.")
    assert request.result(60) == (200, None)
    assert b"DELETE /orders/7" in site.received
    page.goto(f"/log/{world.project.row(method='DELETE').decision_id}")
    expect(page.get_by_text("Approved by")).to_be_visible()


def test_a_running_agent_is_revoked_and_restored_with_no_script(browser, world):
    with watched(browser, world, java_script_enabled=False) as (page, _):
        page.goto("/agents")
        press(page, "Revoke web", "link")
        expect(page.locator("main")).to_contain_text("also cuts off 1 agent")
        assert world.agent.send("GET", "/still") == (200, None)
        press(page, "Revoke")
        expect(page.get_by_text("Cut off")).to_be_visible()
        wait_until(
            lambda: world.agent.send("GET", "/still") == (403, "chain_revoked"), "the refusal"
        )
        press(page, "Undo web")
        expect(page.get_by_role("status")).to_contain_text("may make requests again")
        wait_until(lambda: world.agent.send("GET", "/still") == (200, None), "the way to open")


def test_the_form_says_what_would_happen(page, site):
    page.goto("/check")
    before = len(site.received)
    page.get_by_label("Agent").select_option("tests")
    for path, verdict in (("/basket", "Allowed"), ("/payroll/all", "Refused 403 denied_by_rule")):
        page.get_by_label("URL").fill(f"shop.test:{site.port}{path}")
        press(page, "Check")
        expect(page.get_by_role("status").get_by_role("heading")).to_have_text(verdict)
    assert len(site.received) == before


def test_markup_in_any_field_stays_text(page, world):
    """No name with markup can be signed, but a sidecar that was taken over can record one."""
    text, now = f"{MARKUP}\u202e", time.time()
    writer = "f" * 16
    its = f"{writer}-1"
    named = "issuer project agent task trust sandbox launched_by policy_revision runtime isolation"
    context = dict.fromkeys([*named.split(), "profile", "chain"], text) | {"links": []}
    request = dict.fromkeys(("protocol", "method", "host", "path"), text) | {"port": 1}
    request |= {"query": [text], "secrets": [[text] * 3], "detail": {"reason": text, text: text}}
    outcome = {"status": 200, "sent": 10**5, "received": 1, "address": text, "scrubbed": True}
    records = [
        {"type": "context", "time": now, "context": 1, **context, "launched_by": f"={text}"},
        {"type": "decision", "time": now, "id": its, "context": 1, "code": None, **request},
        {"type": "outcome", "time": now, "id": its, **outcome},
    ]
    with closing(Segments(world.project.home, writer, time.time)) as segments:
        (segment := segments.start()).append(list(map(orjson.dumps, records)))
        segments.finish(segment)
    record_act(world.project.home, "deny", {"by": text, "agent": text, text: text})

    for path in ("/", "/log", f"/log/{its}", "/findings", "/secrets", "/acts", f"/?agent={text}"):
        page.goto(path)
        expect(page.locator("[data-from]")).to_have_count(0)
        expect(page.locator("main")).to_contain_text(f"{MARKUP}\\u202e")
        assert page.locator(".planted, body script").count() == 0
        assert "\u202e" not in page.content()

    page.goto("/log?path=planted")
    with page.expect_download() as download:
        press(page, "CSV", "link")
    [row] = csv.DictReader(download.value.path().read_text().splitlines())
    assert row["launched_by"] == f"'={MARKUP}\\u202e"


def test_a_sandbox_is_created_attached_detached_and_hibernated(page, world):
    if problems := find_runtime(DEFAULT_RUNTIME).problems():
        unavailable(str(problems[0]))

    page.goto("/sandboxes")
    expect(page.get_by_text("No sandboxes here")).to_be_visible()
    page.get_by_label("New sandbox").fill("work")
    press(page, "Create")
    box = page.locator(".boxes li")
    expect(box).to_contain_text(re.compile("work Running.*No agent", re.S))
    page.get_by_label("Agent for work").select_option("tests")
    press(page, "Attach to work")
    expect(box.locator(".chip")).to_have_text("web/tests")
    press(page, "Detach tests from work")
    expect(box).to_contain_text("No agent")
    press(page, "Hibernate work")
    expect(box).to_contain_text("Hibernated")
    listed = world.project.exeat("sandbox list", "--format", "jsonl").stdout
    assert orjson.loads(listed)["state"] == "hibernated"
    press(page, "Resume work")
    expect(box).to_contain_text("Running")


def test_the_keyboard_alone_reaches_a_decision(page):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus-visible").count():
                return
        pytest.fail(f"Tab does not reach {selector}")

    page.goto("/log")
    page.keyboard.press("Tab")
    expect(page.locator(":focus")).to_have_text("Skip to the content")
    expect(page.locator(":focus")).to_be_in_viewport(ratio=1)
    expect(page.locator(":focus")).to_have_css("outline-style", "solid")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_be_focused()
    tab_to("[name=path]")
    page.keyboard.type("/basket\n")
    page.wait_for_url("/log?path=*")
    tab_to("a.whole")
    page.keyboard.press("Enter")
    expect(page.locator(".request")).to_contain_text("/basket")


def test_each_page_fits_a_phone_and_has_a_name_for_each_control(page):
    nameless = """() => [...document.querySelectorAll("a,button,select,input:not([type=hidden])")]
        .filter((it) => !(it.labels?.length || it.ariaLabel || it.textContent.trim()))"""
    page.set_viewport_size({"width": 375, "height": 700})
    for place in PLACES:
        assert page.goto(place.path).ok
        expect(page.locator("[data-from]")).to_have_count(0)
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 375, place.path
        assert page.evaluate(nameless) == []


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    def is_dark():
        colour = page.evaluate("() => getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    page.emulate_media(color_scheme="dark")
    page.goto("/check")
    assert is_dark()
    press(page, "Switch between light and dark")
    page.reload()
    assert not is_dark()
