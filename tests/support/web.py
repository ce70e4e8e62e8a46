"""The example web app as a process, and a browser for it."""

import contextlib
import http.client
import shutil
import signal
import subprocess
import sys
import time

from playwright.sync_api import sync_playwright

from tests.support import ROOT
from tests.support.servers import free_port


def request(port, method, path, body=None, **headers):
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    ) as connection:
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.read()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def web_app(*arguments, cwd, stop=signal.SIGINT, **how):
    """Give its port. It must end well at the signal `stop`."""

    def answers():
        assert process.poll() is None, "the app has ended"
        with contextlib.suppress(ConnectionError):
            return request(port, "GET", "/health")

    port = free_port()
    command = [
        sys.executable,
        ROOT / "examples/web_app.py",
        *map(str, (*arguments, "--port", port)),
    ]
    with subprocess.Popen(command, cwd=cwd, **how) as process:
        try:
            wait_for(answers)
            yield port
            process.send_signal(stop)
            assert process.wait(30) in (0, 130)
        finally:
            process.kill()


@contextlib.contextmanager
def browser_page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1180, "height": 760})
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
        assert errors == []
