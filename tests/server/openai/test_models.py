import anthropic
import openai
import pytest


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_each_client_lists_and_retrieves_the_model_in_its_own_types(scripted, sdk):
    models = getattr(scripted, sdk.__name__)().models
    listed = list(models.list())

    assert [model.id for model in listed] == ["first", "second"]
    assert models.retrieve("second") == listed[1]
    type(listed[1]).model_validate(scripted.http.get("/v1/models/second").json())
    with pytest.raises(sdk.NotFoundError):
        models.retrieve("org/other")


def test_a_name_may_hold_slashes(server):
    assert "/" in server.model
    assert server.openai().models.retrieve(server.model).id == server.model
