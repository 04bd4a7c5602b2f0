"""`BlockingPipeline` and `Executor` take what `Pipeline` takes, and pass all of it on."""

import inspect

import pytest

from pipeline import BlockingPipeline, Executor, InvalidRequest, Pipeline


@pytest.mark.parametrize("client", [BlockingPipeline, Executor])
def test_a_constructor_has_the_signature_of_pipeline_and_passes_it_on(client):
    assert inspect.signature(client) == inspect.signature(Pipeline)
    with pytest.raises(InvalidRequest, match="must be above 0"):
        client(lease=0)


@pytest.mark.parametrize("name", [name for name in vars(Pipeline) if not name.startswith("_")])
def test_each_method_has_a_blocking_one_with_its_signature(name):
    assert inspect.signature(getattr(BlockingPipeline, name)) == inspect.signature(getattr(Pipeline, name))


@pytest.mark.parametrize(
    ("method", "keyword"),
    [
        ("generate", "min_verison"),
        ("generate", "tokenizer"),
        ("submit", "min_verison"),
        ("submit", "watcher"),
    ],
)
def test_an_unknown_keyword_is_refused_by_name(fake_url, run, method, keyword):
    with BlockingPipeline(fake_url, run) as pipe, pytest.raises(TypeError, match=keyword):
        getattr(pipe, method)("hi", **{keyword: None})
