"""Images, audio and video are refused by name, however they are spelt."""

import io
import re
import wave

import openai
import pytest
from commands import command
from PIL import Image
from serving import running

import taut

PARTS = [
    ({"type": "image"}, "an image"),
    ({"type": "image", "text": "A caption.", "url": "cat.png"}, "an image"),
    ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}, "an image"),
    ({"type": "input_image", "image_url": "cat.png"}, "an image"),
    ({"image": "cat.png"}, "an image"),
    ({"type": "text", "text": "Hi", "image": "cat.png"}, "an image"),
    ({"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}}, "audio"),
    ({"type": "audio", "path": "a.wav"}, "audio"),
    ({"type": "audio_url"}, "audio"),
    ({"type": "video_url"}, "a video"),
    ({"type": "file", "file": {"file_id": "a"}}, "a file"),
]
MESSAGES = [
    *(({"content": [{"type": "text", "text": "Hi"}, part]}, f"content[1] holds {kind}") for part, kind in PARTS),
    ({"content": {"type": "image"}}, "content holds an image"),
    ({"content": "Hi", "images": ["AA"]}, "images holds an image"),
    ({"content": None, "audio": {"id": "a"}}, "audio holds audio"),
]


def test_python_and_the_server_name_the_place_and_the_kind(original):
    model, harmless = taut.load(original), [{"role": "user", "content": "Hi", "images": [], "audio": None}]
    with running(original) as server:
        for fields, named in MESSAGES:
            messages, expected = [*harmless, {"role": "user"} | fields], re.escape(f"messages[1].{named}")
            with pytest.raises(taut.InputError, match=expected):
                model.chat(messages)
            with pytest.raises(openai.BadRequestError, match=expected):
                server.chat(extra_body={"messages": messages})
        with pytest.raises(openai.BadRequestError, match="image_data holds an image"):
            server.chat(extra_body={"image_data": ["AA"]})
        assert server.chat(harmless).choices[0].message.content == model.chat(harmless, max_tokens=12)
    with pytest.raises(taut.InputError, match="holds an image"):
        model.chat([{"role": "user", "content": [Image.new("RGB", (2, 2)), "Hi"]}])


def test_a_piped_image_or_sound_is_named(original):
    picture, sound = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (2, 2)).save(picture, "JPEG")
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
    for data, kind in ((picture, "an image"), (sound, "audio")):
        status, _, errors = command("run", original, "-", given=data.getvalue())
        assert status and f"Standard input holds {kind}" in errors
