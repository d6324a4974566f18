import pytest

from tests.bundle.ollama_server import OllamaServer


@pytest.fixture(scope="package")
def ollama():
    with OllamaServer() as server:
        yield server
