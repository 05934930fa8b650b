"""The chat page in Chromium, against the real server."""

import json
import random
import re
import shutil
from pathlib import Path

import dialects
import pytest
import tiny
from browsing import Scripts, Tab, chromium
from playwright.sync_api import expect
from serving import pooled, wait_until

import taut
from taut.report.meaning import KL_MEANINGS, kl_in_words
from taut.store.model_store import find_stored, folder_of

GOLDEN = Path(__file__).parents[1] / "golden" / "chat-page-v1.json"
CONTEXT = 1024


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def scripts(browser, tmp_path_factory):
    """Fill a store with two chat models, a base model, and one that only the test of loading uses."""
    folder = tmp_path_factory.mktemp("page")
    tiny.save(tiny.build(max_position_embeddings=CONTEXT), folder / "original")
    dialects.save(folder / "original", dialects.template(prompt=dialects.THINKING))
    taut.compress(folder / "original", folder / "compressed", recipe="nf4", threads=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TAUT_HOME", str(folder / "home"))
        for name in ("ada", "bea", "plain", "slow"):
            shutil.copytree(folder / "compressed", folder_of(name))
        tiny.edit_json(folder_of("plain") / "tokenizer_config.json", "chat_template")
        yield Scripts(patch)


@pytest.fixture(scope="module")
def server(scripts):
    with pooled(lookup=False) as server:
        yield server


@pytest.fixture
def replies(scripts):
    scripts.reset()
    yield scripts.replies
    scripts.go_on.set()
    scripts.may_load.set()


@pytest.fixture
def context(browser):
    with browser.new_context(reduced_motion="reduce") as context:
        yield context


@pytest.fixture
def open_tab(context, server, replies):
    tabs = []

    def open_tab(url=f"{server.url}/"):
        tabs.append(Tab(context, url))
        return tabs[-1]

    yield open_tab
    assert [failure for tab in tabs for failure in tab.failures] == []


@pytest.fixture
def tab(open_tab):
    tab = open_tab()
    tab.find("#model").select_option("ada")
    return tab


def test_a_reply_streams_with_folded_reasoning_and_ends_with_its_speed(tab, replies, scripts, server):
    stored = find_stored("ada")
    expect(tab.find("#cards")).to_contain_text(f"{stored.nbytes / 1e6:.1f} MB")
    expect(tab.find("#loss")).to_contain_text(kl_in_words(stored.kl))
    assert float(re.search(r"KL (\S+)", tab.find("#model :checked").inner_text())[1]) == float(f"{stored.kl:.2g}")

    replies["ada"] = text = "<think>Six hours.</think>At **noon**.\n\n```python\nif x:\0 é = 1\n```"
    tab.send("When?")
    expect(tab.find(".reply pre")).to_have_text("if x:")
    expect(tab.find(".reply")).to_have_attribute("aria-busy", "true")
    expect(tab.page.get_by_text("Six hours.")).to_be_hidden()
    finished = tab.find(".reply strong").element_handle()
    scripts.go_on.set()
    expect(tab.find(".speed")).to_have_text(re.compile(rf"[\d.]+ tokens/s · {len(text.encode())} tokens · [\d.]+ s"))
    expect(tab.find("#announcements")).to_contain_text("noon")
    assert finished.evaluate("node => node.isConnected")  # So a selection in it would have lasted.
    tab.find("summary").click()
    expect(tab.page.get_by_text("Six hours.")).to_be_visible()

    tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.button("Copy code").click()
    expect(tab.find("#announcements")).to_have_text("Copied.")
    assert tab.page.evaluate("navigator.clipboard.readText()") == "if x: é = 1"
    assert all(url.startswith(server.url) for url in tab.requested)


def test_stop_retry_and_edit_keep_every_version(tab, replies, scripts, server):
    replies["ada"] = "One\0 more"
    server.log.clear()
    tab.send("Count")
    expect(tab.answers).to_have_text(["One"])
    tab.button("Stop").click()
    expect(tab.find(".note")).to_have_text("Stopped.")
    wait_until(lambda: any(" 499 " in line for line in server.log))
    scripts.go_on.set()
    replies["ada"] = "Two"
    tab.button("Retry").click()
    tab.wait_for_reply()
    tab.say("More")
    assert tab.history() == ["Count", "Two", "More"]

    tab.page.get_by_role("button", name="Edit").first.click()
    tab.page.get_by_label("Edit message").fill("Spell")
    tab.press("Enter")
    tab.wait_for_reply()
    assert tab.history() == ["Spell"]
    tab.page.reload()
    expect(tab.find(".versions").first).to_have_text("3 / 3")
    tab.button("Previous version").click()
    expect(tab.prompts).to_have_text(["Count", "More"])
    tab.press("Enter")
    expect(tab.answers).to_have_text(["One"])


def test_settings_reach_the_server_and_a_cut_reply_says_why(tab, replies):
    tab.say("Hi")
    assert tab.posted[-1].keys() == {"model", "messages", "stream", "stream_options"}
    numbers = {"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1, "seed": 0}
    tab.set(system="Be <b>brief</b>.", reasoning="off", max_tokens=3, **numbers)
    tab.say("Again")
    assert (numbers | {"max_tokens": 3, "reasoning_effort": "none"}).items() <= tab.posted[-1].items()
    assert tab.posted[-1]["messages"][0] == {"role": "system", "content": "Be <b>brief</b>."}
    expect(tab.answers.last).to_have_text("Hel")
    expect(tab.find(".note").last).to_contain_text("Cut off at the limit of 3 tokens")

    tab.button("New chat").click()
    expect(tab.find("#active-settings")).to_contain_text("System prompt · Reasoning off · Temperature 0")
    tab.set(temperature=3)
    expect(tab.find("#settings-dialog")).to_be_visible()
    tab.button("Reset").click()
    tab.button("Save").click()
    replies["ada"] = "word " * 20
    tab.say("x" * (CONTEXT - 50))
    expect(tab.find(".note")).to_contain_text("context is full")


def test_failures_are_shown_in_words_and_stay_out_of_the_history(tab):
    tab.say("x" * CONTEXT)
    expect(tab.find(".reply .error")).to_contain_text(re.compile("leaves no room for a reply.*start a new chat"))
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    for response, words in [
        ({"status": 502, "body": "<h1>Bad</h1>"}, "status 502"),
        ({"body": half}, "connection broke"),
        ({"body": half + 'data: {"error": {"message": "No <b>memory</b>."}}\n\n'}, "No <b>memory</b>."),
    ]:
        tab.page.route("**/completions", lambda route, _, response=response: route.fulfill(**response), times=1)
        tab.button("Retry").click()
        expect(tab.find(".reply .error")).to_contain_text(words)
    expect(tab.answers).to_have_text(["Half"])
    expect(tab.find(".versions")).to_have_text("2 / 2")  # The attempts that gave nothing are gone.

    tab.button("New chat").click()
    tab.page.context.set_offline(True)
    tab.say("Lost")
    expect(tab.find(".reply .error")).to_contain_text("cannot be reached")
    tab.page.context.set_offline(False)
    tab.say("Found")
    assert tab.history() == ["Found"]


def test_a_model_that_is_loading_and_a_base_model_say_so(tab, replies, scripts):
    scripts.may_load.clear()
    tab.find("#model").select_option("slow")
    tab.send("Hi")
    expect(tab.find(".reply")).to_contain_text("Loading slow…")
    scripts.may_load.set()
    expect(tab.answers).to_have_text(["Hello."])

    tab.button("New chat").click()
    tab.find("#model").select_option("plain")
    replies["plain"] = " upon a *time*, and more than sixteen tokens"
    tab.say("Once")
    tab.say("Then")
    expect(tab.answers).to_have_text([replies["plain"]] * 2)
    expect(tab.find(".note").last).to_contain_text("no chat template")
    assert tab.posted[-1]["prompt"] == f"Once{replies['plain']}\nThen"


def test_an_empty_store_says_how_to_get_a_model_and_notices_one(open_tab, tmp_path, monkeypatch):
    model = folder_of("ada")
    monkeypatch.setenv("TAUT_HOME", str(tmp_path))
    with pooled() as empty:
        tab = open_tab(f"{empty.url}/")
        expect(tab.find("#no-models")).to_be_visible()
        expect(tab.find("#no-models")).to_contain_text("taut pull")
        shutil.copytree(model, folder_of("new"))
        tab.page.evaluate("dispatchEvent(new Event('focus'))")
        expect(tab.find("#cards")).to_contain_text("new")
        tab.button("Compare").click()
        expect(tab.notices).to_contain_text("needs two models")


def test_a_comparison_is_fair_and_marks_the_first_difference(tab, replies, scripts):
    tab.say("Hi")
    tab.button("Compare").click()
    tab.find("#other-model").select_option("bea")
    replies |= {"ada": "The **tide is**\0 rising now.", "bea": "The **tide is** risen now."}
    tab.send("Tide?")
    expect(tab.answers.nth(1)).to_have_text("The tide is")
    expect(tab.find(".reply").last).to_contain_text("Waiting for its turn")
    tab.button("New chat").click()
    tab.button("Compare").click()
    tab.send("Meanwhile")
    expect(tab.find(".reply")).to_contain_text("Waiting for its turn")
    tab.page.go_back()
    assert len(tab.posted) == 2
    scripts.go_on.set()
    expect(tab.find("mark")).to_have_text(["rising", "risen"])
    expect(tab.find(".verdict")).to_contain_text("differ after 3 words")
    expect(tab.find(".row .progress")).to_have_count(0)
    _, left, right, other = tab.posted
    assert left | {"model": "bea"} == right and tab.history(2) == ["Hi", "Hello.", "Tide?"]
    assert left["temperature"] == 0 and {"seed", "top_p", "top_k", "min_p", "repetition_penalty"} <= left.keys()
    assert "seed" not in other

    replies |= {"ada": "<think>Up.</think>Yes.", "bea": "<think>Down.</think>Yes."}
    tab.say("Sure?")
    assert [tab.history(index)[3] for index in (-2, -1)] == [
        "The **tide is** rising now.",
        "The **tide is** risen now.",
    ]
    expect(tab.find(".verdict").last).to_have_text(re.compile("reasoning differs from the first word. Each .* its own"))
    tab.button("Show where").click()
    expect(tab.page.get_by_text("Down", exact=True)).to_be_in_viewport()
    for theirs, verdict in [("Yes.", "identical"), ("*Yes.*", "only in formatting"), ("Yes. No.", "after 1 word.")]:
        replies |= {"ada": "Yes.", "bea": theirs}
        tab.button("Retry").click()
        expect(tab.find(".verdict").last).to_contain_text(verdict)


HOSTILE = """<script>pwned()</script><img src=x onerror=pwned()> <a href="javascript:pwned()">a</a>

[b](javascript:pwned()) [c](JaVaScRiPt:pwned()) [d](data:text/html,x) [e](//host.invalid) [f](v1/models) <javascript:x>
![g](https://host.invalid/secret.png) [h](https://host.invalid/"onclick="pwned())

```"><svg/onload=pwned()>
</code></pre><iframe src=x>
```
| <style>*{display:none}</style> |
|---|"""


def test_hostile_text_is_never_markup(tab, replies, server):
    replies["ada"] = f"<think><img src=x></think>{HOSTILE}"
    tab.say("<img src=x onerror=pwned()>")
    expect(tab.answers).to_contain_text('<script>pwned()</script><img src=x onerror=pwned()> <a href="javascript:')
    expect(tab.titles).to_have_text(["<img src=x onerror=pwned()>"])
    expect(tab.find("#turns :is(script, img, iframe, style, [onclick], [onload], [onerror])")).to_have_count(0)
    links = tab.find("#turns a").evaluate_all("links => links.map((link) => [link.text, link.href, link.rel])")
    assert links == [
        ["Image: g", "https://host.invalid/secret.png", "noopener noreferrer"],
        ["h", "https://host.invalid/%22onclick=%22pwned()", "noopener noreferrer"],
    ]
    assert all(re.match(rf"{server.url}/($|page/|v1/)", url) for url in tab.requested)
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>'")


# Each text is rendered at once, and again as it would arrive. The result is given as tags, without most attributes.
RENDER = """async ([texts, streams]) => {
    const { Markdown } = await import("./page/markdown.js");
    const tags = (node) => {
        if (node.nodeType === Node.TEXT_NODE) return node.data;
        const inner = [...node.childNodes].map(tags).join("");
        const name = node.localName === "span" ? node.className : node.localName;
        if (!name || ["div", "thead", "tbody", "figure", "figcaption"].includes(name)) return inner;
        const detail = node.href ?? (node.start > 1 ? node.start : name === "td" ? node.className : "");
        return name === "button" ? "" : `<${name}${detail && ` ${detail}`}>${inner}</${name}>`;
    };
    return texts.map((text) => {
        const view = new Markdown();
        for (let end = streams ? 0 : text.length; end <= text.length; end++) view.show(text.slice(0, end));
        return tags(view.node);
    });
}"""
MARKDOWN = {
    "# A #\n###### *B*\n#tag\n\nC\n===\n* * *": "<h1>A</h1><h6><em>B</em></h6><p>#tag</p><h1>C</h1><hr></hr>",
    "***a** b* ~~c~~ __d__": "<p><em><strong>a</strong> b</em> <del>c</del> <strong>d</strong></p>",
    "**Note:**x **a *b***": "<p><strong>Note:</strong>x <strong>a <em>b</em></strong></p>",
    "a_b_c 2*3*4 x**2 + y**2 a * b * c \\*d\\*": "<p>a_b_c 2*3*4 x**2 + y**2 a * b * c *d*</p>",
    "`*a*` `` ` `` **open `too": "<p><code>*a*</code> <code>`</code> **open `too</p>",
    "\\(a_1 * b_1\\) $5\n\\[\n- x\n\\]": "<p><formula>\\(a_1 * b_1\\)</formula> $5</p><p>\\[\n- x\n\\]</p>",
    '[*a*](http://a.test/b_(c) "T") x[0](1)': "<p><a http://a.test/b_(c)><em>a</em></a> x[0](1)</p>",
    "(http://a.test/_b_c).": "<p>(<a http://a.test/_b_c>http://a.test/_b_c</a>).</p>",
    "[http://a.test](http://b.test)": "<p><a http://b.test/>http://a.test</a></p>",
    "Do:\n3. a\n  - b\n\n4. c\n\nEnd": (
        "<p>Do:</p><ol 3><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>End</p>"
    ),
    "- a\n\t- [x] b\n1. c": "<ul><li><p>a</p><ul><li><p>☑ b</p></li></ul></li></ul><ol><li><p>c</p></li></ol>",
    "1. a\n   ```\n   b\n\n- c\n   ```\n2. d": (
        "<ol><li><p>a</p><pre><code>b\n\n- c</code></pre></li><li><p>d</p></li></ol>"
    ),
    "> a\r\n> > b\r\n\r\n    c": (
        "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><pre><code>c</code></pre>"
    ),
    "````md\n```\n\t*a*\n````\nb": "md<pre><code>```\n\t*a*</code></pre><p>b</p>",
    "```py\nif a1: 'b#' + 2 # c": (
        "py<pre><code><keyword>if</keyword> a1: <string>'b#'</string> + <number>2</number> <comment># c</comment>"
        "</code></pre>"
    ),
    "T\na | b\n-|-:\n| `c\\|d` | 1 | extra |": (
        "<p>T</p><table><tr><th>a</th><th>b</th></tr>"
        "<tr><td><code>c|d</code></td><td right>1</td><td>extra</td></tr></table>"
    ),
}


def test_markdown_and_the_words_for_a_loss(tab):
    for streams in (False, True):
        assert tab.page.evaluate(RENDER, [[*MARKDOWN], streams]) == [*MARKDOWN.values()]

    # No mix of marks loses a word, or leaves anything behind from when it was half written.
    marks = ["*", "**", "_", "`", "\n```\n", "~~", "[", "]", "(", ")", "|", "\n|-|\n", "\\", "$$", " ", " Z "]
    marks += ["\n", "\n\n", "\n- ", "\n  1. ", "\n> ", "\n# ", "\n    ", "\n---", "\n\\[", "\\]"]
    choose = random.Random(0).choices
    texts = ["".join(choose(marks, [1] * 15 + [6] + [1] * 10, k=25)) for _ in range(150)]
    whole = tab.page.evaluate(RENDER, [texts, False])
    assert whole == tab.page.evaluate(RENDER, [texts, True])
    assert [text.count("Z") for text in whole] == [text.count("Z") for text in texts]

    # These would overflow the stack, or never end, in a parser that recursed or searched without a bound.
    floods = [unit * (120_000 // len(unit)) + "Z" for unit in ("> ", "[", "[a](", "*a _b ", "\\(", " ", "|")]
    floods += ["- " * 40_000 + "Z", "**a " * 1000 + "Z" + " a**" * 1000]
    assert all("Z" in text and text.count("<") < 100 for text in tab.page.evaluate(RENDER, [floods, False]))

    losses = [kl for most in [*KL_MEANINGS][:-1] for kl in (most, most + 1e-6)]
    in_words = "async (losses) => losses.map((await import('./page/models.js')).klInWords)"
    assert tab.page.evaluate(in_words, losses) == [*map(kl_in_words, losses)]


def test_version_1_is_read_from_the_browser_and_from_a_file(tab, tmp_path):
    golden = json.loads(GOLDEN.read_text("utf-8"))
    (record,) = golden["conversations"]
    later = {"id": "later", "version": 2}
    tab.stored(record, later)
    tab.page.reload()
    expect(tab.notices).to_contain_text("format version 2")
    tab.titles.click()
    expect(tab.prompts).to_have_text(["When is low tide?", "And then?"])
    expect(tab.answers).to_have_text(["At noon.", "It rises again.", "It falls *and"])
    expect(tab.find(".reply").first).to_contain_text(re.compile(r"74 MB · KL 0.071.*1.2 s.*40.0 tokens/s"))
    expect(tab.find(".note").nth(1)).to_have_text("This model does not use the reasoning setting. Stopped.")
    assert json.loads(tab.download("Export all")) == golden

    tab.manage("Tides")
    assert "## You\n\nWhen is low tide?\n\n## smol:t4\n\n> Six hours on.\n\nAt **noon**." in tab.download(
        "Export Markdown"
    )
    tab.say("Thanks")  # This server lacks those models, so two of its own take over their columns.
    assert [tab.history(index)[-2] for index in (-2, -1)] == ["It rises again.", "It falls *and"]

    cycle = record | {"turns": [record["turns"][0] | {"parent": 0}], "leaf": 0}
    for content, words in [
        ("{", "not JSON"),
        ("[]", "no taut conversations"),
        (json.dumps(golden | {"conversations": [record, cycle]}), "conversation 2 is damaged"),
        (json.dumps(golden), "Imported 1 conversation."),
    ]:
        (tmp_path / "chats.json").write_text(content)
        tab.find("#import-file").set_input_files(tmp_path / "chats.json")
        expect(tab.notices).to_contain_text(words)
    assert sorted(len(each.get("turns", [])) for each in tab.stored()) == [0, 3, 4] and later in tab.stored()


def test_two_tabs_lose_nothing(tab, open_tab, replies, scripts):
    other = open_tab()
    tab.say("First")
    other.say("Second")
    for each in (tab, other):
        expect(each.titles).to_have_text(["Second", "First"])

    replies["ada"] = "Slow\0ly."
    tab.send("More")
    other.titles.get_by_text("First").click()
    expect(other.answers).to_have_text(["Hello.", "Slow"])  # It is saved while it runs.
    expect(other.find(".note").last).to_contain_text("unfinished")
    other.manage("First")
    other.page.get_by_label("Name", exact=True).fill("Renamed")
    other.press("Enter")
    wait_until(lambda: "Renamed" in [record["title"] for record in other.stored()])
    scripts.go_on.set()
    expect(tab.notices).to_contain_text("as a copy")
    tab.wait_for_reply()
    wait_until(lambda: "Slowly." in json.dumps(other.stored()))
    tab.page.reload()
    expect(tab.answers).to_have_text(["Hello.", "Slowly."])
    assert sorted(tab.titles.all_inner_texts()) == ["First (copy)", "Renamed", "Second"]

    other.manage("First (copy)")
    other.button("Delete").click()
    expect(tab.answers).to_have_count(0)
    other.button("Undo").click()
    expect(tab.titles).to_have_count(3)
    tab.find("#search").fill("SLOWLY")
    expect(tab.titles).to_have_text(["First (copy)"])


def test_a_full_store_is_reported_and_the_conversation_is_kept(context, open_tab, server):
    devtools = context.new_cdp_session(context.new_page())
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    tab = open_tab()
    tab.say("Keep this")
    expect(tab.notices).to_contain_text("storage is full")
    assert tab.stored() == [] and "Hello." in tab.download("Export all")
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    tab.button("New chat").click()
    tab.say("Delete this")
    tab.manage("Delete this")
    tab.button("Delete").click()
    expect(tab.notices).not_to_contain_text("storage is full")
    assert [record["title"] for record in tab.stored()] == ["Keep this"]


def test_the_keyboard_is_enough(tab, replies, scripts):
    tab.page.reload()
    expect(tab.find("#cards")).to_contain_text("ada")
    expect(tab.message).to_be_focused()
    devtools = tab.page.context.new_cdp_session(tab.page)
    devtools.send("Input.imeSetComposition", {"text": "に", "selectionStart": 1, "selectionEnd": 1})
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229})
    devtools.send("Input.insertText", {"text": "日"})
    expect(tab.prompts).to_have_count(0)

    replies["ada"] = "One\0 two"
    for key in ("Shift+Enter", "b", "Enter"):
        tab.press(key)
    expect(tab.answers).to_have_text(["One"])
    tab.press("Escape")
    expect(tab.find("#announcements")).to_contain_text("Stopped.")
    scripts.go_on.set()
    for key in ("ArrowUp", "x", "Escape", "/", "ArrowUp", "c", "Enter"):
        tab.press(key)
    expect(tab.answers).to_have_text(["One two"])
    tab.wait_for_reply()
    assert [tab.history(0), tab.history(1)] == [["日\nb"], ["日\nbc"]]

    names = []
    for _ in range(9):
        tab.press("Shift+Tab")
        names.insert(0, tab.page.evaluate("document.activeElement.ariaLabel"))
    assert names[:4] == ["Model", "Compare", "Settings", "Conversation"]
    assert names[4:] == ["Previous version", "Copy message", "Edit", "Copy reply", "Retry"]
    tab.press("Control+,")
    expect(tab.page.get_by_label("System prompt")).to_be_focused()
    tab.press("Escape")
    tab.press("Control+k")
    expect(tab.find("#search")).to_be_focused()
    tab.press("Control+Shift+O")
    expect(tab.prompts).to_have_count(0)
    tab.press("d")
    tab.page.reload()
    expect(tab.message).to_have_value("d")


def test_a_phone_in_both_themes(tab, replies):
    tab.page.set_viewport_size({"width": 320, "height": 560})
    expect(tab.find("#sidebar")).to_be_hidden()
    tab.button("Compare").click()
    replies["ada"] = replies["bea"] = f"{'w' * 60}\n```\n{'c' * 60}\n```\n|{'t' * 60}|\n|-|\n\n" + "a\n\n" * 12
    tab.say("y" * 80)
    expect(tab.find(".verdict")).to_be_in_viewport()
    for part in ("#bar button:visible", "#pickers select", ".prompt > p", ".markdown > *", "#composer"):
        assert tab.find(part).evaluate_all("nodes => nodes.every((node) => node.getBoundingClientRect().right <= 320)")
    tab.find("#scroller").evaluate("node => node.scrollTo(0, 0)")
    tab.button("Go to the end").click()
    expect(tab.find(".verdict")).to_be_in_viewport()

    light, dark = "rgb(255, 255, 255)", "rgb(23, 25, 27)"
    expect(tab.find("body")).to_have_css("background-color", light)
    tab.page.emulate_media(color_scheme="dark")
    expect(tab.find("body")).to_have_css("background-color", dark)
    tab.button("Show conversations").click()
    tab.button("Dark theme").click()
    tab.press("Escape")
    expect(tab.button("Show conversations")).to_be_focused()
    tab.page.reload()
    expect(tab.answers).to_have_count(2)
    expect(tab.find("body")).to_have_css("background-color", light)


def test_a_key_is_asked_for_behind_a_proxy_on_plain_http(context, open_tab, server):
    with pooled(folder_of("ada"), api_key="s3cret", lookup=False) as keyed:
        public = "http://proxy.test/sub/path/"  # The route below answers for it, so no name is looked up.

        def forward(route):
            route.fulfill(response=route.fetch(url=route.request.url.replace(public, f"{keyed.url}/")))

        context.route("http://proxy.test/**", lambda route: route.abort())
        context.route(f"{public}**", forward)
        tab = open_tab(public)
        assert not tab.page.evaluate("isSecureContext")
        tab.button("Cancel").click()
        tab.button("Enter key").click()
        tab.page.get_by_label("API key", exact=True).fill("wrong")
        tab.press("Enter")
        expect(tab.find("#key-refused")).to_be_visible()
        tab.page.get_by_label("API key", exact=True).fill("s3cret")
        tab.press("Enter")
        tab.say("Hi")
        tab.page.reload()
        tab.button("Copy reply").click()
        tab.message.press("ControlOrMeta+v")
        expect(tab.message).to_have_value("Hello.")
        assert "s3cret" not in tab.page.evaluate("JSON.stringify(localStorage)") + json.dumps(tab.stored())
        tab.button("Forget the API key").click()
        expect(tab.find("#key-dialog")).to_be_visible()
        assert all(url.startswith(public) for url in tab.requested)
        context.unroute_all(behavior="ignoreErrors")
