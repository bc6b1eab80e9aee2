"""Accelerators that are not NVIDIA's. JAX's CPU devices answer in their name."""

import pytest

from tests.cases import write_case
from tests.command import as_run, check, jaxcomm, site


def pretending(folder, backend, model, version):
    source = f"""
        import types, jax

        jax.default_backend = lambda: {backend!r}
        jax.Device.device_kind = property(lambda _: {model!r})
        jax.Device.local_hardware_id = property(lambda device: device.id)
        if {backend!r} == "gpu":
            client = types.SimpleNamespace(platform_version={version!r})
            jax.Device.client = property(lambda _: client)
    """
    return {**site(folder, source), "JAX_PLATFORMS": "cpu,cpu"}  # plain "cpu" asks for no GPUs


@pytest.mark.parametrize(
    ("backend", "model", "name"),
    [("tpu", "TPU v5 lite", "tpu"), ("gpu", "AMD Instinct MI300X", "rocm 60443")],
)
def test_it_is_named_and_gets_no_verdict(tmp_path, backend, model, name):
    run = check("--devices", 4, platform="auto", env=pretending(tmp_path, backend, model, name))
    assert (run.code, run.blamed) == (2, [("unsupported-accelerator", [], [])])
    assert f"JAX runs on 4 x {model} ({name})" in run.text
    assert run.report["platform"] != "cpu" and "virtual CPU device," not in run.text
    assert not any(result["comparisons"] for result in run.results.values())


def test_verify_still_runs_there_and_says_so(tmp_path):
    env = pretending(tmp_path, "tpu", "TPU v5 lite", "")
    done = jaxcomm("verify", write_case(tmp_path, "fine"), "--json", "-", env=env)
    run = as_run(done.returncode, done.stdout, done.stderr)
    assert (run.code, run.report["platform"]) == (0, None)
    assert "8 x TPU v5 lite" in run.text and "CPU" not in run.text
    assert jaxcomm("verify", "--platform=gpu", tmp_path / "fine.py", env=env).returncode == 1
