"""Write tiny FP8, MXFP4 and NVFP4 checkpoints, as the tools that publish them lay them out."""

import json
import shutil

import tiny
import torch

DOWN = "model.layers.0.mlp.down_proj"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn


def spread(scales, block, shape):
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def fp8(ending, block=(None, None), store=lambda scales: scales, dtype=E4M3, exponents=False, **others):
    """Return a function that gives a matrix's tensors by the endings of their names, and the weights that they mean."""

    def make(shape):
        sizes = [size or whole for size, whole in zip(block, shape, strict=True)]
        counts = [-(-whole // size) for size, whole in zip(sizes, shape, strict=True)]
        scales = 2.0 ** torch.randint(-11, -8, counts) if exponents else (1 + torch.rand(counts)).bfloat16() / 1024
        codes = (80 * torch.randn(shape)).clamp(-448, 448).to(dtype)
        stored = {"": codes, ending: store(scales)} | {f".{name}": torch.tensor(one) for name, one in others.items()}
        return stored, codes.float() * spread(scales, sizes, shape)

    return make


def nibbles(shape):
    codes = torch.randint(16, shape)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), E2M1[codes]


def nvfp4(shape):
    (pairs, levels), scales = nibbles(shape), (20 + 80 * torch.rand(shape[0], shape[1] // 16)).to(E4M3)
    factor = (1 + torch.rand(())) / 2000
    stored = {
        "": pairs,
        "_scale": scales,
        "_scale_2": factor,
        ".input_scale": torch.ones(()),
        ".k_scale": torch.ones(()),
    }
    return stored, levels * spread(scales, (1, 16), shape) * factor


def mxfp4(shape):
    (pairs, levels), exponents = nibbles(shape), torch.randint(-6, -3, (shape[0], shape[1] // 32))
    stored = {"_blocks": pairs.reshape(shape[0], -1, 16), "_scales": (exponents + 127).to(torch.uint8)}
    return stored, levels * spread(2.0**exponents, (1, 32), shape)


_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
FORMS = {
    "fp8 blocks": (fp8("_scale_inv", (128, 128), torch.Tensor.float), _BLOCKS),
    "fp8 exponents": (
        fp8("_scale_inv", (128, 128), lambda scales: scales.to(torch.float8_e8m0fnu), exponents=True),
        _BLOCKS | {"scale_fmt": "ue8m0"},
    ),
    "fp8 tensor": (
        fp8("_scale_inv", store=torch.squeeze, activation_scale=1.0),
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "fp8 e5m2": (fp8("_scale", store=torch.squeeze, dtype=torch.float8_e5m2), {"quant_method": "fp8"}),
    "fbgemm": (fp8("_scale", (1, None)), {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    "modelopt fp8 blocks": (
        fp8("_scale", (128, 128), lambda scales: scales[:, None, :, None].float()),
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
    ),
    "modelopt nvfp4": (nvfp4, {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
}


def quantized(folder, form, model_type="llama", only="", **sizes):
    """Write the folders "model" and "decoded", its twin in fp32. Return the weights of the quantized matrices.

    The matrices of the layers are quantized, if their names contain `only`.
    """
    sizes = {"hidden_size": 160, "intermediate_size": 288, "num_hidden_layers": 1, "num_attention_heads": 2} | sizes
    sizes |= {"moe_intermediate_size": 32} if model_type == "qwen3_moe" else {}
    tiny.save(tiny.build(model_type, **sizes), folder / "decoded")
    return quantize_saved(folder, form, only)


def quantize_saved(folder, form, only=""):
    """Do the same for a model that is saved in "decoded" already."""
    (make, settings), stored, weights = FORMS[form], {}, {}

    def decode(tensors):
        for name, tensor in tensors.items():
            if (
                tensor.ndim == 1
                or "layers" not in name
                or only not in name
                or name.endswith(("gate.weight", "layer.weight"))
            ):
                continue
            module, stack = name.removesuffix(".weight"), tensor.reshape(-1, *tensor.shape[-2:])
            parts, values = zip(*(make(matrix.shape) for matrix in stack), strict=True)
            tensors[name] = torch.stack(values).reshape(tensor.shape)
            weights.update({f"{module}.{n}" if tensor.ndim == 3 else module: v.numpy() for n, v in enumerate(values)})
            stored[name] = {
                (module if ending.startswith(".") else name) + ending: torch.stack([each[ending] for each in parts])
                if tensor.ndim == 3
                else part
                for ending, part in parts[0].items()
            }

    def encode(tensors):
        for name, parts in stored.items():
            del tensors[name]
            tensors |= parts

    tiny.edit_tensors(folder / "decoded", decode)
    tiny.edit_tensors(shutil.copytree(folder / "decoded", folder / "model"), encode)
    if "quant_method" in settings:
        tiny.edit_json(folder / "model" / "config.json", quantization_config=settings)
    else:
        file = {"producer": {"name": "modelopt"}, "quantization": settings}
        (folder / "model" / "hf_quant_config.json").write_text(json.dumps(file))
    return weights
