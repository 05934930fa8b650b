import json
import subprocess
import sys

import pytest
import tiny
import torch
from commands import command, output

import taut


def test_compress_shows_progress_and_ends_with_the_report(original, tmp_path):
    status, printed, errors = command("compress", original, "-o", tmp_path / "modèle 1", "--recipe", "q5")
    assert status == 0
    assert " left" in errors
    for label in ("Size", "Bits per weight", "KL divergence", "Top-1 agreement", "Speed"):
        assert label in printed
    assert output("info", tmp_path / "modèle 1").endswith(printed)


def test_info_as_json(original, compressed):
    before, after = (json.loads(output("info", folder, "--json")) for folder in (original, compressed))
    assert (before["report"], list(before["weights_by_format"])) == (None, ["float32"])
    assert (after["report"]["recipe"], next(iter(after["weights_by_format"]))) == ("t4", "4-bit trellis codes")
    assert after["folder_bytes"] == after["report"]["folder_bytes"]


def test_run_uses_the_template_unless_told_not_to(compressed):
    model, options = taut.load(compressed), ["--max-tokens", 12, "--temperature", 0.8, "--seed", 3]
    same = {"max_tokens": 12, "temperature": 0.8, "seed": 3}
    assert output("run", compressed, "Hi", *options) == model.chat([{"role": "user", "content": "Hi"}], **same) + "\n"
    assert output("run", compressed, "-", "--raw", *options, given="Hi") == model.generate("Hi", **same) + "\n"


def test_chat_remembers_until_cleared(compressed):
    model, first = taut.load(compressed), [{"role": "user", "content": "a"}]
    one = model.chat(first, max_tokens=6)
    two = model.chat([*first, {"role": "assistant", "content": one}, {"role": "user", "content": "b"}], max_tokens=6)
    assert (
        output("chat", compressed, "--max-tokens", 6, given="a\n\nb\n/clear\na\n/exit\nc\n") == f"{one}\n{two}\n{one}\n"
    )


def test_eval_and_bench_as_json(original, compressed, tmp_path):
    (tmp_path / "text").write_text(tiny.PROSE)
    arguments = ["--reference", original, "--text", tmp_path / "text", "--chunks", 2, "--json"]
    quality = json.loads(output("eval", compressed, *arguments))
    assert 0 < quality["kl"] < 1
    assert quality["scored_tokens"] == 158
    speed = json.loads(
        output("bench", original, "--prompt", 32, "--generate", 4, "--depth", 8, "--threads", 2, "--json")
    )
    assert (
        min(
            speed[key] for key in ("prefill_tokens_per_s", "decode_tokens_per_s", "bandwidth_share", "arithmetic_share")
        )
        > 0
    )
    assert "Prefill" not in output("bench", compressed, "--prompt", 0)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "./absent", "Hi"], "no folder absent"),
        (["run", "MODEL", "a" * 200], "context of 160"),
        (["run", "MODEL", "\udcff"], "Unicode"),
        (["run", "MODEL", "Hi", "--threads", "0"], "threads is 0"),
        (["chat", "MODEL", "--top-p", "2"], "top_p is 2"),
        (["compress", "MODEL", "-o", "./absent", "--recipe", "q9"], "taut recipes"),
        (["eval", "MODEL", "--reference", "MODEL", "--text", "absent.txt"], "absent.txt"),
        (["bench", "MODEL", "--prompt", "512"], "512 tokens of context"),
    ],
)
def test_bad_input_is_one_line(compressed, arguments, complaint):
    status, printed, errors = command(*(compressed if argument == "MODEL" else argument for argument in arguments))
    assert (status, printed, errors.count("\n")) == (1, "", 1)
    assert errors.startswith("Error: ")
    assert complaint in errors


def test_a_closed_pipe_ends_quietly(compressed):
    line = [sys.executable, "-m", "taut", "run", compressed, "Hi"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_running_and_compressing_need_no_heavy_imports(original, compressed, tmp_path):
    script = """if True:
        import sys, taut, taut.cli.app, taut.cli.main
        taut.load(sys.argv[1]).generate("a", max_tokens=2)
        assert not {"torch", "transformers", "scipy", "huggingface_hub"} & set(sys.modules)
        assert not {"taut.lm.documents", "taut.lm.models.adapters.merging"} & set(sys.modules)
        taut.compress(sys.argv[2], sys.argv[3])
        assert not {"torch", "transformers"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, compressed, original, tmp_path / "out"], check=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_device_that_is_not_there_gives_one_clear_error(compressed):
    status, _, said = command("run", compressed, "Hi", "--device", "cuda")
    assert (status, said.count("\n"), "device cpu" in said) == (1, 1, True)
    with pytest.raises(taut.InputError, match="give cpu, cuda"):
        taut.load(compressed, device="tpu")
