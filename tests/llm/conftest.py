import pytest

from llamas import write_chat_model, write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tied Llama of 4 layers. Tests copy it before they change it."""
    return write_model(tmp_path_factory.mktemp("tiny"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A Llama of 2 layers in bfloat16, with a chat template."""
    return write_chat_model(tmp_path_factory.mktemp("chatty"), num_hidden_layers=2, dtype="bfloat16")
