"""Make inputs for a transformers model from text, from a folder of images or of WAV files, or at random."""

import mimetypes
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from taut.errors import InputError
from taut.extras import require_extra
from taut.lm.calibration.chunks import chunks_of
from taut.lm.documents.omissions import Omissions
from taut.lm.documents.reading import read_documents, spread
from taut.lm.documents.records import Chat
from taut.lm.documents.tokens import as_texts
from taut.lm.text.tokenizer import Tokenizer
from taut.nn.pretrained import explaining

Sample = dict[str, torch.Tensor]
MOST_SAMPLES = 160
_TEXT_TOKENS = 128
_DECODED_TOKENS = 24
_ENDINGS = {
    "pixel_values": (".jpg", ".jpeg", ".png", ".bmp", ".webp"),
    "input_features": (".wav",),
    "input_values": (".wav",),
}


def read_samples(model: Any, folder: Path, path: Path, most: int = MOST_SAMPLES) -> list[Sample]:
    kind = model.main_input_name
    if kind == "input_ids":
        samples = _texts(folder, path, most)
    elif kind not in _ENDINGS:
        raise InputError(
            f"This model reads {kind}, which taut cannot make from files. Give inputs to taut.nn.compress in Python."
        )
    else:
        files = _files_in(path, _ENDINGS[kind], "image/" if kind == "pixel_values" else "audio/")
        samples = (_images if kind == "pixel_values" else _sounds)(folder, spread(files, most))
    return [_complete(model, sample) for sample in samples]


def _files_in(folder: Path, endings: tuple[str, ...], medium: str) -> list[Path]:
    """List the files to read. Warn of subfolders, and of files of this medium in other formats, which are skipped."""
    files, omissions = [], Omissions()
    for path in sorted(folder.iterdir() if folder.is_dir() else ()):
        if path.suffix.lower() in endings and not path.name.startswith("._"):  # macOS keeps attributes in those.
            files.append(path)
        elif path.is_dir() or (mimetypes.guess_type(path.name)[0] or "").startswith(medium):
            omissions.add(f"Only the {', '.join(endings)} files directly in {folder} are read, and not", path.name)
    if not files:
        raise InputError(f"{folder} is not a folder with {', '.join(endings)} files for this model. Give one, or none.")
    omissions.warn()
    return files


def _processor(kind: Any, folder: Path) -> Any:
    with explaining(f"transformers cannot prepare inputs for {folder}", "Leave out the calibration data."):
        return kind.from_pretrained(folder, trust_remote_code=False)


def _texts(folder: Path, path: Path, most: int) -> list[Sample]:
    """Read text in pieces about as long as a paragraph, joining short lines and cutting long ones."""
    documents, tokenizer = read_documents(path), _processor(transformers.AutoTokenizer, folder)
    length = min(_TEXT_TOKENS, tokenizer.model_max_length)
    takes_chats = tokenizer.chat_template and (folder / "tokenizer.json").exists()
    if takes_chats and any(isinstance(document, Chat) for document in documents):
        chunks = spread(chunks_of(documents, Tokenizer(folder, len(tokenizer)), length), most)
        return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in torch.tensor(chunks)[:, None]]
    words, step = " ".join(as_texts(documents)).split(), _TEXT_TOKENS * 3 // 4
    texts = (" ".join(words[start : start + step]) for start in spread([*range(0, len(words), step)], most))
    return [dict(tokenizer(text, max_length=length, truncation=True, return_tensors="pt")) for text in texts]


def _images(folder: Path, files: list[Path]) -> list[Sample]:
    require_extra("transformers", "Reading images", "PIL")
    from PIL import Image, ImageOps

    processor, samples = _processor(transformers.AutoImageProcessor, folder), []
    for file in files:
        try:
            with Image.open(file) as image:
                picture = ImageOps.exif_transpose(image).convert("RGB")
        except (OSError, ValueError, Image.DecompressionBombError) as problem:
            raise InputError(f"{file} cannot be read as an image ({problem}). Remove it from the folder.") from None
        samples.append(dict(processor(picture, return_tensors="pt")))
    return samples


def _sounds(folder: Path, files: list[Path]) -> list[Sample]:
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    extractor, samples = _processor(transformers.AutoFeatureExtractor, folder), []
    for file in files:
        try:
            rate, data = wavfile.read(file)
            if not data.size or not 1000 <= rate <= 400_000:
                raise ValueError(f"{len(data)} samples at {rate} Hz")
        except Exception as problem:  # scipy raises struct's errors too.
            raise InputError(f"{file} cannot be read as a WAV file ({problem}). Remove it from the folder.") from None
        sound = data[: 30 * rate].reshape(-1, data.size // len(data)).mean(axis=1)
        if data.dtype.kind in "iu":
            sound = sound / 2.0 ** (8 * data.itemsize - 1) - (data.dtype.kind == "u")
        sound = resample_poly(sound, extractor.sampling_rate, rate).astype(np.float32)
        samples.append(dict(extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")))
    return samples


def random_samples(model: Any, count: int) -> list[Sample]:
    random, config, kind = torch.Generator().manual_seed(0), model.config, model.main_input_name

    def make() -> torch.Tensor:
        if kind == "input_ids":
            length = min(32, getattr(config, "max_position_embeddings", None) or 32)
            return torch.randint(config.get_text_config().vocab_size, (1, length), generator=random)
        if kind == "pixel_values":
            size = getattr(config, "image_size", 224)
            shape = (getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size))
        else:
            shape = (config.num_mel_bins, 2 * config.max_source_positions) if kind == "input_features" else (16_000,)
        return torch.randn((1, *shape), generator=random)

    return [_complete(model, {kind: make()}) for _ in range(count)]


def _complete(model: Any, sample: Sample) -> Sample:
    """Cast the sample to the model's type. Give an encoder-decoder the tokens that it generates itself."""
    sample = {name: value.to(model.dtype) if value.is_floating_point() else value for name, value in sample.items()}
    if model.config.is_encoder_decoder and model.can_generate():
        generated = model.generate(
            **sample, max_new_tokens=_DECODED_TOKENS, do_sample=False, num_beams=1, return_dict_in_generate=True
        )
        sample["decoder_input_ids"] = generated["sequences"]
    elif model.config.is_encoder_decoder and model.main_input_name != "pixel_values":
        sample["decoder_input_ids"] = torch.full((1, 1), getattr(model.config, "decoder_start_token_id", None) or 0)
    return sample
