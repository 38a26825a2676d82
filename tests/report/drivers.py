"""Chromium and Firefox behind one small interface, so that a test is written once. Both get real input events.

Playwright cannot drive Debian's Firefox, so that is spoken to in WebDriver BiDi directly.
"""

import itertools
import json
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from websockets.sync.client import connect

_PATIENCE_S = 30
_KEYS = {
    "ArrowRight": "\ue014",
    "ArrowLeft": "\ue012",
    "ArrowDown": "\ue015",
    "Shift": "\ue008",
    "Control": "\ue009",
    "Enter": "\ue007",
}
_OFFLINE = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
    "app.update.enabled": False,
}


class Driver:
    """A subclass has `open`, `js`, `move`, `click`, `drag`, `press`, `turn_wheel` and `faults`."""

    def wait_for(self, expression):
        deadline = time.monotonic() + _PATIENCE_S
        while not self.js(f"Boolean({expression})"):
            assert time.monotonic() < deadline, (expression, self.faults)
            time.sleep(0.02)

    def texts(self, selector):
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map(item => item.textContent)")

    def text(self, selector):
        return self.texts(selector)[0]

    def place(self, selector, text=""):
        """The left, top, width and height of the first match that holds `text`, once it is in view."""
        return self.js(f"""(() => {{
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const found = all.find(item => item.textContent.includes({json.dumps(text)}));
            found.scrollIntoView({{block: "center"}});
            const box = found.getBoundingClientRect();
            return [box.left, box.top, box.width, box.height];
        }})()""")

    def click_on(self, selector, text=""):
        left, top, width, height = self.place(selector, text)
        self.click(left + width / 2, top + height / 2)


class Chromium(Driver):
    def __init__(self, tab):
        self.tab, self.faults, self.mouse = tab, tab.faults, tab.page.mouse

    def open(self, path):
        self.tab.open(path)

    def js(self, expression):
        return self.tab.page.evaluate(expression)

    def move(self, x, y):
        self.mouse.move(x, y)

    def click(self, x, y):
        self.mouse.click(x, y)

    def drag(self, x, y, by):
        self.mouse.move(x, y)
        self.mouse.down()
        self.mouse.move(x + by, y)
        self.mouse.up()

    def press(self, *keys):
        self.tab.page.keyboard.press("+".join(keys))

    def turn_wheel(self, x, y, by):
        """With Ctrl held."""
        self.mouse.move(x, y)
        self.tab.page.keyboard.down("Control")
        self.mouse.wheel(0, by)
        self.tab.page.keyboard.up("Control")


class Firefox(Driver):
    def __init__(self, socket):
        self.socket, self.numbers, self.faults, self.url = socket, itertools.count(), [], None
        self._send("session.new", capabilities={})
        self.context = self._send("browsingContext.create", type="tab")["context"]
        self._send("browsingContext.setViewport", context=self.context, viewport={"width": 900, "height": 800})
        self._send("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"], contexts=[self.context])

    def _send(self, method, **parameters):
        number = next(self.numbers)
        self.socket.send(json.dumps({"id": number, "method": method, "params": parameters}))
        while (message := json.loads(self.socket.recv(_PATIENCE_S))).get("id") != number:
            self._note(message["params"])
        assert message["type"] == "success", message
        return message["result"]

    def _note(self, event):
        if "request" not in event:
            self.faults.append(event["text"])
        elif not (url := event["request"]["url"]).startswith("data:") and url != self.url:
            self.faults.append(f"asked for {url}")

    def open(self, path):
        self.url = path.resolve().as_uri()
        self._send("browsingContext.navigate", context=self.context, url=self.url, wait="complete")

    def js(self, expression):
        answer = self._send(
            "script.evaluate",
            expression=f"JSON.stringify(({expression}) ?? null)",
            target={"context": self.context},
            awaitPromise=False,
        )
        assert answer["type"] == "success", answer
        return json.loads(answer["result"]["value"])

    def _act(self, kind, *actions):
        source = {"type": kind, "id": kind, "actions": list(actions)}
        self._send("input.performActions", context=self.context, actions=[source])

    @staticmethod
    def _to(x, y):
        return {"type": "pointerMove", "x": round(x), "y": round(y)}

    def move(self, x, y):
        self._act("pointer", self._to(x, y))

    def click(self, x, y):
        self.drag(x, y, 0)

    def drag(self, x, y, by):
        down, up = ({"type": name, "button": 0} for name in ("pointerDown", "pointerUp"))
        self._act("pointer", self._to(x, y), down, self._to(x + by, y), up)

    def _keys(self, kind, keys):
        self._act("key", *({"type": kind, "value": _KEYS.get(key, key)} for key in keys))

    def press(self, *keys):
        self._keys("keyDown", keys)
        self._keys("keyUp", keys)

    def turn_wheel(self, x, y, by):
        self._keys("keyDown", ["Control"])
        self._act("wheel", {"type": "scroll", "x": round(x), "y": round(y), "deltaX": 0, "deltaY": by})
        self._keys("keyUp", ["Control"])


@contextmanager
def open_firefox(program):
    with tempfile.TemporaryDirectory() as profile:
        settings = (f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in _OFFLINE.items())
        Path(profile, "user.js").write_text("\n".join(settings))
        command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
        log = Path(profile, "output.log")
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env={"HOME": profile, "PATH": "/usr/bin"})
        try:
            while not (address := re.search(r"ws://127\.0\.0\.1:\d+(?=\n)", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            with connect(f"{address[0]}/session", max_size=None, proxy=None) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()
            process.wait()
