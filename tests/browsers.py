"""Helpers for testing the HTML pages in a real browser."""

from contextlib import contextmanager

from playwright.sync_api import expect

INJECTION_TEXT = '"></style></script></select><script>alert(1)</script><img src=x> {{ 7 * 7 }} $& $\\oops$ '
"""User data that HTML, Jinja, `String.replace` or matplotlib would interpret if it were not escaped."""
PHONE_VIEWPORT = {"width": 390, "height": 800}

expect.set_options(timeout=20_000)


@contextmanager
def open_checked_page(browser, **context_options):
    """Open a page, and fail on exit if it logged an error, violated its content security policy or opened an alert.

    The page's `requested_urls` lists the URLs that it requested, except data: and blob: URLs.
    """
    errors = []

    def on_request(request):
        if not request.url.startswith(("data:", "blob:")):
            page.requested_urls.append(request.url)

    def on_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    def on_console_message(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            errors.append(message.text)

    with browser.new_context(**context_options) as context:
        page = context.new_page()
        page.requested_urls = []
        page.on("request", on_request)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", on_dialog)
        page.on("console", on_console_message)
        yield page
    assert not errors, errors


def get_texts(page, selector):
    return page.locator(selector).all_inner_texts()


def get_visible_ids(page):
    """Return the row ids on the current page of the selected list."""
    return get_texts(page, ".subject .id")


def select_tab(page, name):
    page.get_by_role("tab", name=name).click()


def collect_all_ids(page):
    """Page through the selected list to its end, and return the row ids."""
    row_ids = get_visible_ids(page)
    next_button = page.locator(".list").get_by_label("Next page").first
    while next_button.count() and next_button.is_enabled():
        next_button.click()
        row_ids += get_visible_ids(page)
    return row_ids


def is_within_viewport(page):
    """Whether neither the document nor any card overflows horizontally."""
    return page.evaluate(
        "[...document.querySelectorAll('html, .card')].every((box) => box.scrollWidth <= box.clientWidth + 1)"
    )


def has_no_injected_markup(page):
    """Whether the page has only its own two script elements (data and code), and only embedded images."""
    return page.locator("script").count() == 2 and page.locator("img:not([src^='data:'])").count() == 0
