import tomllib
from pathlib import Path

import pytest

from grpo_jax.integrations.versions import SUPPORTED, is_newer, require_trainer, require_transformers

ROOT = Path(__file__).parents[2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["1.20", "1.20.0", "1.20.1.dev0", "1.20.0+local", "1.21.3"])
def test_accepts_the_range(pretend_installed, version):
    pretend_installed("trl", version)
    assert require_trainer("trl") is None
    assert not is_newer("trl")


@pytest.mark.parametrize("version", ["1.22.0", "1.22.0.dev0", "1.160.0", "2.0"])
def test_a_newer_version_gets_one_warning(pretend_installed, version):
    pretend_installed("trl", version)
    with pytest.warns(UserWarning, match=f"trl {version} is newer") as caught:
        require_trainer("trl")
    assert len(caught) == 1
    assert is_newer("trl")


@pytest.mark.parametrize("version", ["1.19.9", "1.2.0", "0.29.1", "unknown"])
def test_refuses_older_versions(pretend_installed, version):
    pretend_installed("trl", version)
    with pytest.raises(ImportError, match=f"needs trl>=1.20, but {version} is installed"):
        require_trainer("trl")


@pytest.mark.parametrize("version", ["4.57.1", "5.2.0", "5.8.1"])
def test_refuses_an_older_transformers(pretend_installed, version):
    pretend_installed("transformers", version)
    with pytest.raises(ImportError, match=f"needs transformers>=5.9 .* {version} is installed"):
        require_transformers()


@pytest.mark.parametrize("version", ["5.9.0", "5.17.0", None])
def test_accepts_a_later_transformers_or_none(pretend_installed, version):
    pretend_installed("transformers", version)
    assert require_transformers() is None


def test_the_tunix_extra_bounds_numba():
    assert (
        "numba>=0.60"
        in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["tunix"]
    )


def test_says_what_to_install(pretend_installed):
    pretend_installed("tunix", None)
    with pytest.raises(ImportError, match=r"not installed\. Run: pip install 'google-tunix>="):
        require_trainer("tunix")


@pytest.mark.parametrize("name", SUPPORTED)
def test_extras_and_manual_state_the_same_range(name):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert SUPPORTED[name].requirement in extras[name]
    assert f"`{SUPPORTED[name]}`" in (ROOT / "docs/trainers.md").read_text()
