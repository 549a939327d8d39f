from base64 import b64encode

import pytest
from helpers import PNG, cli, ending, sql, write

import acc_ray as acc


def test_an_image_is_an_artifact_that_outlasts_a_crash_and_reaches_the_model(start, server, home):
    team = start(on=server.model())
    server.script.extend([{"choices": [{"message": {"content": "A cat."}}]}] * 2)
    team.stop_all()
    task = team.submit("clerk", "What is it?", images=[write("cat.JPG", PNG)], session="s")
    team.crash()
    team.resume()
    assert task.result(10).output == team.run("clerk", "Sure?", session="s").output == "A cat."
    url = f"data:image/png;base64,{b64encode(PNG).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    assert [request["messages"][0]["content"] for request in server.requests] == [parts, parts]
    assert sql(home, "SELECT digest, content FROM artifacts") == [(task.events()[0].body.request.images[0], PNG)]
    assert team.verify().ok
    sql(home, "DELETE FROM artifacts")
    assert not team.verify().ok


def test_the_same_id_with_another_image_is_other_work(start, model):
    model.will("A cat.")
    team = start()
    assert team.run("clerk", "?", id="t", images=[PNG]).output == team.run("clerk", "?", id="t", images=[PNG]).output
    with pytest.raises(acc.BadInput, match="another set of images"):
        team.run("clerk", "?", id="t", images=[PNG + b"!"])


def test_a_long_session_sends_its_newest_images_only(start):
    chat = start(on=(model := acc.testing.ScriptedModel(lambda prompt: "ok"))).session("clerk")
    for turn in range(3):
        chat.run("look", images=[PNG + bytes([turn, n]) for n in range(8)])
    assert [len(m.get("images", ())) for m in model.prompts[-1].messages if m["role"] == "user"] == [0, 8, 8]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (["nope.png"], "No such file"),
        ([b"%PDF"], "not a PNG"),
        ([PNG * 400_000], "over the limit"),
        ("a.png", "a list"),
    ],
)
def test_what_is_no_image_is_refused_before_anything_is_stored(start, images, message):
    team = start()
    with pytest.raises(acc.BadInput, match=message):
        team.run("clerk", "?", images=images)
    assert team.status().tasks == {}


def test_the_command_line_checks_it_before_it_starts_anything():
    assert "not a PNG" in cli("run", "assistant", "?", "--image", write("a.png", "text"), code=2).stderr


def test_the_embedded_model_does_not_pretend_to_see(start, weights):
    assert "cannot see images" in ending(start(on=acc.Model()), images=[PNG]).detail
