"""Images in requests and in sessions."""

import io
import signal
import struct
import zlib

import numpy as np
import pytest
from harness import PLACEHOLDER, SideConnection, ids, image, make_checkpoint, user
from PIL import Image


def noise(seed, width=56, height=56):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def png_of(width, height, data):
    """Whole in its structure, whatever `data` holds."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def part(data, **more):
    return {"type": "image", "data": data, **more}


def text(words):
    return {"type": "text", "text": words}


def counters(client):
    status = client.call("status")
    return status["server"]["images_decoded"], status["engine"]["images_encoded"]


def test_an_image_is_the_same_in_every_form(client):
    pixels = noise(1, 50, 30)
    messages = [user([text("See "), part(png(pixels))])]
    done = client.call("tokenize", messages=messages)
    tokens, start = ids(done["tokens"]), ids(done["tokens"]).index(PLACEHOLDER)
    assert done["length"] == len(tokens) + 3
    assert done["images"][0].items() >= {"start": start, "end": start + 4, "width": 50, "height": 30}.items()
    assert "image 50x30" in client.call("detokenize", tokens=tokens)["text"]

    want, raw = client.cold(messages=messages), {"data": pixels.tobytes(), "width": 50, "height": 30}
    assert np.array_equal(client.cold(tokens=tokens, images=[png(pixels)]), want)
    assert np.array_equal(client.cold(tokens=tokens, images=[raw]), want)
    assert np.array_equal(client.cold(messages=[user([text("See "), part(**raw)])]), want)
    assert not np.array_equal(client.cold(tokens=tokens, images=[png(noise(2, 50, 30))]), want)


def test_a_frame_in_shared_memory_is_copied_whole(shared_daemon, client):
    pixels = noise(5, 2000, 1000).tobytes()  # more than the daemon copies at a time
    session, shape = client.create(), {"width": 2000, "height": 1000}
    with SideConnection(shared_daemon("tiny-k3").socket) as side:
        data = {"shm": side.attach(7 + len(pixels), bytes(7) + pixels), "offset": 7, "size": len(pixels)}
        client.call("session.append", session=session, tokens=[PLACEHOLDER], images=[{"data": data, **shape}])
    assert client.get(session)["images"][0]["data"] == pixels


def test_images_stand_in_any_role_and_follow_reordered_results(client):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("a", "b")]
    messages = [
        {"role": "system", "content": [part(png(noise(1)))]},
        {"role": "assistant", "content": [part(png(noise(2)))], "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": [part(png(noise(3, 28, 28)))]},
        {"role": "tool", "tool_call_id": "b", "content": [part(png(noise(4)))]},
    ]
    session = client.create()
    rows, _ = client.eval(session=session, messages=[*messages[:2], messages[3], messages[2]])
    assert np.array_equal(rows, client.cold(messages=messages))
    assert client.get(session)["messages"][:4] == messages

    late = client.create(scope="late results")
    client.call("session.append", scope="late results", session=late, messages=[*messages[:2], messages[3]])
    assert np.array_equal(client.eval(scope="late results", session=late, messages=[messages[2]])[0], rows)
    assert client.get(late, scope="late results")["messages"][:4] == messages


@pytest.mark.threads
def test_a_growing_chat_reuses_its_earlier_turns_and_images(new_daemon):
    client = new_daemon().start().client()
    turns = [user("One"), user([part(png(noise(1)))]), user("Two"), user([part(png(noise(2)))]), user("Three")]
    results = [client.eval(messages=turns[: count + 1]) for count in range(len(turns))]
    assert counters(client) == (2, 2)
    for count, (rows, done) in enumerate(results):
        spans = client.call("tokenize", messages=turns[: count + 1])["turns"]
        assert done["usage"]["reused"] >= (spans[-1]["start"] if count else 0)
        assert np.array_equal(rows, client.cold(messages=turns[: count + 1]))


@pytest.mark.threads
def test_a_session_keeps_its_images_at_the_size_they_came_in(new_daemon):
    daemon = new_daemon(max_image_tokens=2, saved_state_size=0).start()
    client, first, second = daemon.client(), user([part(image("baseline.jpg"))]), user([part(png(noise(1)))])
    client.create(name="s")
    client.eval(session="s", messages=[first], max_image_tokens=1, add_generation_prompt=False)
    want, _ = client.eval(session="s", messages=[second], max_image_tokens=99, add_generation_prompt=False)
    assert counters(client) == (2, 2)
    spans = client.get("s")["images"]
    assert [span["end"] - span["start"] <= most for span, most in zip(spans, (1, 2), strict=True)] == [True, True]

    client = daemon.restart(signal.SIGKILL, max_image_tokens=0).client()
    assert np.array_equal(client.eval(session="s")[0], want)
    client.call("session.append", session="s", messages=[second])
    *old, new = client.get("s")["images"]
    assert old == spans and new["end"] - new["start"] == 4


def test_cuts_forks_and_copies_hold_with_images(new_daemon):
    client = new_daemon().start().client()
    raw = {"data": noise(2).tobytes(), "width": 56, "height": 56}
    content = [text("a"), part(png(noise(1))), text("b"), part(**raw), text("c")]
    client.create(name="s")
    client.call("session.append", session="s", messages=[user(content)])
    client.call("session.append", session="s", tokens=[PLACEHOLDER] * 2, images=[image("rgb.png"), raw])
    log, (want, _) = client.get("s"), client.eval(session="s")
    assert log["messages"] == [user(content)] and log["images"][2]["data"] == image("rgb.png")
    assert "data" not in client.get("s", image_data=False)["images"][2]

    refused = client.refusal("session.rollback", session="s", length=log["images"][1]["start"] + 1)
    assert refused.code == "invalid" and "image" in refused.message
    cut = client.call("session.fork", session="s", length=log["images"][1]["end"])["session"]
    assert client.get(cut)["messages"] == [user(content[:4])]

    client.create(name="copy", scope="other")
    client.call("session.import", session="copy", scope="other", page=client.call("session.get", session="s"))
    assert np.array_equal(client.eval(session="copy", scope="other")[0], want)
    client.call("session.delete", session="copy", scope="other")

    stored = client.call("status")["store"]["bytes"]
    client.call("session.fork", session="s", name="fork")
    assert client.call("status")["store"]["bytes"] - stored < len(raw["data"])
    for session in ("s", cut):
        client.call("session.delete", session=session)
    assert client.get("fork")["messages"] == log["messages"]
    client.call("session.delete", session="fork")
    assert client.call("status")["store"]["bytes"] == 0


@pytest.mark.threads
@pytest.mark.parametrize(
    ("given", "code", "words"),
    [
        (part(image("rgb.png")[:-40]), "invalid", "truncated"),
        (part(image("baseline.jpg")[:-200]), "invalid", "truncated"),
        (part(png_of(56, 56, b"not deflate")), "invalid", "damaged"),
        (part(png_of(100_000, 100_000, b"")), "too_large", "100000"),
        (part(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"), "unsupported", "HEIC"),
        (part(b'<svg xmlns="http://www.w3.org/2000/svg"/>'), "unsupported", "SVG"),
        (part(b"%PDF-1.7\n"), "unsupported", "PDF"),
        (part("/etc/passwd"), "invalid", "path"),
        ({"type": "image_url", "image_url": {"url": "file:///etc/passwd"}}, "invalid", "URL"),
        (part(bytes(11), width=2, height=2), "invalid", "12"),
        (part(bytes(12), width=2), "invalid", "height"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_and_never_logged(client, given, code, words):
    session = client.create()
    for op in ("generate", "session.append"):
        refused = client.refusal(op, session=session, messages=[user([given])])
        assert refused.code == code and words in refused.message
    assert client.get(session)["revision"] == 0


@pytest.mark.parametrize(("size", "limit"), [((4032, 3024), "context"), ((1680, 1680), "state-memory")])
def test_a_photo_that_does_not_fit_is_refused_with_the_cure(new_daemon, tmp_path, size, limit):
    model = make_checkpoint("tiny-k3", tmp_path / "model")
    (model / "preprocessor_config.json").unlink()
    client = new_daemon(model, state_memory="20M").start().client()
    file = io.BytesIO()
    Image.new("RGB", size).save(file, "JPEG")
    messages = [user([part(file.getvalue())])]
    refused = client.refusal("eval", messages=messages)
    assert refused.code == "too_large" and limit in refused.message and "--max-image-tokens" in refused.message
    assert client.call("eval", messages=messages, max_image_tokens=16)["usage"]["prompt"] < 300


def test_images_must_match_their_placeholders(client):
    for tokens, images in (([PLACEHOLDER], []), ([1], [png(noise(1))]), ([PLACEHOLDER] * 2, [png(noise(1))])):
        refused = client.refusal("eval", tokens=tokens, images=images)
        assert refused.code == "invalid" and f"has {len(images)} images" in refused.message


def test_a_text_model_refuses_images_by_name(connect):
    client = connect("tiny-linear")
    for request in ({"messages": [user([part(image("rgb.png"))])]}, {"tokens": [1], "images": [image("rgb.png")]}):
        refused = client.refusal("eval", **request)
        assert refused.code == "unsupported" and "image" in refused.message
    assert "images" not in client.call("hello")["features"]
