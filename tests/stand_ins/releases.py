"""Made-up releases of JAX for the real uv. Each leads to the JAX of the tests."""

import sysconfig
import zipfile

from jaxcomm.verification.startup import jaxcomm_import_hook

_STARTUP = (
    "import os, runpy, site; site.addsitedir({packages!r}); os.environ['RELEASE'] = {version!r}; "
    f"runpy.run_path({jaxcomm_import_hook.__file__!r})['after_jax']"
    "(lambda: setattr(__import__('jax'), '__version__', {version!r}))\n"
)


def index_in(folder):
    """The environment in which uv sees JAX 9.1 to 9.8, of which 9.4 does not install."""
    for version in (f"9.{minor}" for minor in range(1, 9)):
        startup = _STARTUP.format(packages=sysconfig.get_path("purelib"), version=version)
        needs = "Requires-Dist: absent\n" * (version == "9.4")
        write_wheel(folder, "jax", version, {"release.pth": startup}, needs)
    (folder / "uv.toml").write_text(f"no-index = true\nfind-links = ['{folder}']\n")
    settings = {"UV_CONFIG_FILE": folder / "uv.toml", "UV_OFFLINE": 1}
    return {**settings, "UV_CACHE_DIR": folder / "uv", "XDG_CACHE_HOME": folder / "cache"}


def write_wheel(folder, name, version, files, needs=""):
    info = f"{name}-{version}.dist-info"
    contents = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in (contents | files).items():
            wheel.writestr(path, text)
