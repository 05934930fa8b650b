"""Use the chat page in Chromium, against a server whose tiny models write what a test tells them to."""

import contextlib
import shutil
import threading

import pytest
import tiny
from playwright.sync_api import expect, sync_playwright

from taut.lm.server import service
from taut.lm.text.tokenizer import Tokenizer

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("The chat page is tested in Chromium, which is not on PATH.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


class Scripts:
    """Each model that is loaded writes the reply under its folder's name. A NUL in it waits for `go_on`."""

    def __init__(self, patch):
        self.replies, self.go_on, self.may_load = {}, threading.Event(), threading.Event()
        open_model = service.open_for_generating

        def open_scripted(*arguments, **options):
            assert self.may_load.wait(60)
            source, engine, draft = open_model(*arguments, **options)
            engine.forward = self._scripted(engine.forward, source.folder)
            return source, engine, draft

        patch.setattr(service, "open_for_generating", open_scripted)

    def reset(self):
        self.replies.clear()
        self.go_on.clear()
        self.may_load.set()

    def _scripted(self, forward, folder):
        tokenizer = Tokenizer(folder, tiny.VOCABULARY)

        def scripted(*feeds):
            logits = forward(*feeds)
            before, pauses, after = self.replies.get(folder.name, "Hello.").partition("\0")
            tokens = [*tokenizer.encode(before + after, add_special_tokens=False), tiny.EOS]
            for row, feed in zip(logits, [feed for feed in feeds if feed.wanted], strict=True):
                written = len(feed.sequence.tokens) - feed.sequence.prompt_length
                if pauses and written == len(before.encode()):
                    assert self.go_on.wait(60)
                row[tokens[min(written, len(tokens) - 1)]] += 100
            return logits

        return scripted


class Tab:
    """A tab records the bodies that its page posts, the addresses that it asks for, and its scripts' failures."""

    def __init__(self, context, url):
        self.page, self.posted, self.requested, self.failures = context.new_page(), [], [], []
        self.page.on("request", self._record)
        self.page.on("pageerror", lambda error: self.failures.append(str(error)))
        self.page.on("console", lambda line: "Content Security" in line.text and self.failures.append(line.text))
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(url)
        self.find, self.press = self.page.locator, self.page.keyboard.press
        self.message, self.notices, self.titles = self.find("#message"), self.find("#notices"), self.find(".row a")
        self.prompts, self.answers = self.find(".prompt > p"), self.find(".reply > .markdown")

    def _record(self, request):
        self.requested.append(request.url)
        if request.method == "POST":
            self.posted.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def send(self, text):
        self.message.fill(text)
        self.button("Send").click()

    def wait_for_reply(self):
        expect(self.find("#send")).to_be_visible()

    def say(self, text):
        self.send(text)
        self.wait_for_reply()

    def history(self, index=-1):
        return [message["content"] for message in self.posted[index]["messages"]]

    def set(self, **settings):
        self.button("Settings").click()
        for name, value in settings.items():
            field = self.find(f"#settings-dialog [name={name}]")
            (field.select_option if name == "reasoning" else field.fill)(str(value))
        self.button("Save").click()

    def manage(self, title):
        self.button(f"Rename, export or delete {title}").click()

    def download(self, button):
        with self.page.expect_download() as started:
            self.button(button).click()
        return started.value.path().read_text("utf-8")

    def stored(self, *added):
        """Put records straight into the browser's database, and return all that it holds."""
        return self.page.evaluate(_USE_DATABASE, added)


_USE_DATABASE = """async (added) => {
    const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const table = (await result(indexedDB.open("taut"))).transaction("conversations", "readwrite");
    for (const record of added) table.objectStore("conversations").put(record);
    const found = await result(table.objectStore("conversations").getAll());
    await new Promise((resolve) => (table.oncomplete = resolve));
    return found;
}"""
