"""Real headless browsers that can reach only loopback."""

import base64
import json
import os
import socket
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.programs import find_executable
from tests.support.servers import wait_until

# Playwright's own flags already disable background networking, component updates and metrics.
CHROMIUM_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-quic",
    "--disable-gpu",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]
FIREFOX_PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "extensions.update.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
    "browser.newtabpage.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}


@contextmanager
def run_chromium():
    """Yield a Playwright browser with a fake camera."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=find_executable("chromium"),
            args=CHROMIUM_FLAGS,
            ignore_default_args=["--hide-scrollbars"],
        )


class MarionetteClient:
    """A client of Firefox's automation protocol. Playwright drives only its own Firefox build."""

    def __init__(self, stream):
        self._stream = stream
        self._read_message()  # the handshake
        self.send_command("NewSession", timeouts={"implicit": 30_000})

    def _read_message(self):
        length = b""
        while (byte := self._stream.read(1)).isdigit():
            length += byte
        return json.loads(self._stream.read(int(length)))

    def send_command(self, name, **parameters):
        """Run the WebDriver command `name`, and return its value."""
        message = json.dumps([0, 0, f"WebDriver:{name}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read_message()
        if error:
            raise RuntimeError(f"{name} failed: {error['message']}")
        return result.get("value")

    def find_element(self, selector):
        """Wait for an element that matches `selector`, and return its id."""
        reference = self.send_command("FindElement", using="css selector", value=selector)
        return next(iter(reference.values()))

    def take_screenshot(self, selector):
        """Return a PNG of the element that matches `selector`."""
        return base64.b64decode(self.send_command("TakeScreenshot", id=self.find_element(selector)))


@contextmanager
def run_firefox(profile_directory):
    """Yield a `MarionetteClient` of a Firefox whose profile is in the empty `profile_directory`."""
    (profile_directory / "user.js").write_text(
        "".join(
            f'user_pref("{name}", {json.dumps(value)});\n'
            for name, value in FIREFOX_PREFERENCES.items()
        )
    )
    flags = ["--headless", "--marionette", "--no-remote", "--profile", profile_directory]
    env = os.environ | {
        "HOME": str(profile_directory),
        "MOZ_DISABLE_NONLOCAL_CONNECTIONS": "1",
        "MOZ_CRASHREPORTER_DISABLE": "1",
    }
    port_path = profile_directory / "MarionetteActivePort"
    with subprocess.Popen([find_executable("firefox-esr"), *flags], env=env) as process:
        try:
            port = int(wait_until(lambda: port_path.exists() and port_path.read_text()))
            with (
                socket.create_connection(("127.0.0.1", port), timeout=60) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield MarionetteClient(stream)
        finally:
            process.kill()  # its child processes exit with it
