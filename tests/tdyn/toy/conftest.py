import pytest

from tests.conftest import cli


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder that `tdyn demo` writes, and the command's result."""
    folder = tmp_path_factory.mktemp("demo") / "tdyn-demo"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        return folder, cli("demo", "--out", folder)
