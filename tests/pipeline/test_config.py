"""What a `WorkerConfig` passes to a worker process."""

from pipeline.config import WorkerConfig


def test_only_the_options_that_were_set_become_flags():
    """A value that equals the default is passed too, since it must override the environment."""
    config = WorkerConfig(role="reference", model="m", device=None, grace=20, cache_gib=0)
    assert config.arguments() == ["reference", "--model=m", "--cache-gib=0.0", "--grace=20.0"]
    assert config.environment() == {}


def test_secrets_go_by_environment():
    config = WorkerConfig(engine="vllm", engine_key="secret", engine_url="http://me:secret@127.0.0.1:1")
    assert config.arguments() == ["generate", "--engine=vllm"]
    assert config.environment() == {
        "ROLLSTREAM_ENGINE_KEY": "secret",
        "ROLLSTREAM_ENGINE_URL": "http://me:secret@127.0.0.1:1",
    }
