"""A JAX plugin, which JAX calls after the script's own settings and before it creates devices."""

import os
import sys


def initialize() -> None:
    if hooks := sys.modules.get("jaxcomm.verification.programs.live.hooks"):
        os.environ.update(hooks.settings_for_virtual_devices())
