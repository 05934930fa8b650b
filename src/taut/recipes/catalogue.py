"""List the built-in recipes, by what they are good for."""

from taut.fit.conversion import Absmax, Microscaled, NormalFloat, Nvfp4, Posit, SmallFloat
from taut.fit.cubic import Cubic
from taut.fit.exact import Lossless
from taut.fit.export_grids import CurvedBlocks, PlainBlocks, PlainGroups, SteppedBlocks
from taut.fit.factoring import Blast, LowRank, Monarch
from taut.fit.higgs import Higgs
from taut.fit.low_bit_activations import NarrowInputs, OutlierBlocks
from taut.fit.method import Method
from taut.fit.pruning import Hybrid, Pruned
from taut.fit.rotated import Rotated
from taut.fit.slim import Slim
from taut.fit.spqr import Spqr
from taut.fit.trellis import Trellis
from taut.graph.values import Role
from taut.recipes.recipe import TABLES, Recipe
from taut.recipes.rewrites import Balance, Slice, SortChannels

DEFAULT_RECIPE = "t4"


def _trellis(bits: int, use_when: str) -> Recipe:
    tables: dict[Role, Method] = {"head": Trellis(max(3.0, bits + 0.25)), "embedding": Trellis(max(3.0, float(bits)))}
    source = "QTIP's trellis coding, with a small code that byte shuffles decode, and a width for each row"
    return Recipe(f"t{bits}", use_when, Trellis(float(bits)), source, tables, 0.25)


def _rotated(bits: int, use_when: str, *, head: int, embedding: int) -> Recipe:
    source = "GPTQ, on a rotated input and with levels for a normal distribution"
    return Recipe(
        f"q{bits}", use_when, Rotated(bits), source, {"head": Rotated(head), "embedding": Rotated(embedding)}, 0.2
    )


def _exact(name: str, use_when: str, method: Lossless, source: str) -> Recipe:
    return Recipe(name, use_when, method, source, dict.fromkeys(TABLES, method))


def _gguf(kind: str, use_when: str, method: Method, head: Method, spare_bits: float = 0.0) -> Recipe:
    tables: dict[Role, Method] = {"head": head, "embedding": method, "position": Lossless()}
    return Recipe(f"gguf-{kind}", use_when, method, "GPTQ, on llama.cpp's grids", tables, spare_bits, rewrite=Balance())


def _for_vllm(bits: int, use_when: str) -> Recipe:
    source, tables = "GPTQ, on compressed-tensors' grid", dict.fromkeys(TABLES, Lossless())
    return Recipe(f"w{bits}a16", use_when, PlainGroups(bits), source, tables, rewrite=Balance(), for_bands=Lossless())


FAMILIES = {
    "The least loss for the size": [
        _trellis(2, "Nothing larger fits; expect a damaged model."),
        _trellis(3, "t4 does not fit in memory."),
        _trellis(4, "The default: a little over a quarter of BF16's size."),
        _trellis(5, "About a quarter of t4's loss is worth a quarter more bytes."),
        _trellis(6, "The loss should be hard to notice."),
    ],
    "Plain codes: the widest, and a little faster on AVX2": [
        _rotated(2, "Like t2, with far more loss.", head=4, embedding=3),
        _rotated(3, "Like t3, with about twice its loss.", head=4, embedding=4),
        _rotated(4, "Like t4, with about twice its loss.", head=5, embedding=4),
        _rotated(5, "Like t5, with about twice its loss.", head=6, embedding=5),
        _rotated(6, "Like t6, a little larger and with a little more loss.", head=7, embedding=6),
        _rotated(7, "The loss should be hard to measure.", head=8, embedding=7),
        _rotated(8, "Half of BF16's size is enough.", head=8, embedding=8),
    ],
    "No loss at all": [
        _exact("lossless", "Every bit of a BF16 model must stay, in 70% of the memory.", Lossless(), "ZipServ"),
        _exact(
            "lossless-archive",
            "The same, smaller on disk but slow to open.",
            Lossless(archive=True),
            "DFloat11, with DEFLATE's Huffman codes",
        ),
    ],
    "To export to llama.cpp, Ollama or vLLM": [
        # llama.cpp's Q4_K_M spends 0.27 bits a weight or more on wider matrices, depending on the model's shape.
        _gguf("q4_k", "GGUF, the size of Q4_K_M: the one to choose.", SteppedBlocks(4), SteppedBlocks(6), 0.27),
        _gguf("q4_0", "GGUF, for llama.cpp's fastest kernels.", PlainBlocks(4), SteppedBlocks(6)),
        _gguf("iq4_nl", "GGUF, the size of Q4_0 with less loss.", CurvedBlocks(), SteppedBlocks(6)),
        _gguf(
            "q8_0",
            "GGUF, with a loss that is hard to measure.",
            PlainBlocks(8, scale_tries=4),
            PlainBlocks(8, scale_tries=4),
        ),
        _for_vllm(4, "compressed-tensors, with 4-bit integers."),
        _for_vllm(8, "compressed-tensors, with 8-bit integers."),
    ],
    "No calibration, or a number format that other hardware has": [
        Recipe("higgs", "4 bits with no calibration at all.", Higgs(), "HIGGS, on pairs of weights"),
        Recipe("nf4", "The model is meant for QLoRA's 4 bits.", NormalFloat(), "QLoRA's NF4"),
        Recipe("mxfp8", "8-bit floats with a power of two for each 32.", Microscaled(4, 3), "MXFP8, scales rounded up"),
        Recipe("mxfp4", "4-bit floats with a power of two for each 32.", Microscaled(2, 1, False), "OCP MX 1.0"),
        Recipe("nvfp4", "4-bit floats with an 8-bit scale for each 16.", Nvfp4(), "NVFP4, with Four Over Six"),
        Recipe("fp6", "6-bit floats, E3M2, with a scale for each row.", SmallFloat(3, 2), "FP6-LLM"),
        Recipe("fp5", "5-bit floats, E2M2; a recipe file gives any other.", SmallFloat(2, 2), "FP6-LLM"),
        Recipe("posit8", "8-bit posits, with a scale for each row.", Posit(), "posits, widened in registers"),
        Recipe("cubic", "4 bits on a curve fitted to each group.", Cubic(), "CubicQuant"),
    ],
    "Other integer formats, and narrow inputs": [
        Recipe("spqr", "4 bits, with the most sensitive weights kept at 16.", Spqr(), "SpQR"),
        Recipe(
            "bipolar", "3 bits that each mean plus or minus, with no zero.", Rotated(3, bipolar=True), "bipolar-INT"
        ),
        Recipe(
            "w6a6",
            "6-bit weights and inputs, with 8-bit inputs to the down projections.",
            Absmax(6, 6),
            "FlexQ",
            {"down": Absmax(6, 8)},
        ),
        Recipe("w4a4", "4-bit weights and inputs, in groups sized for this CPU.", NarrowInputs(), "inspired by APEX4"),
        Recipe(
            "w4a4-outliers",
            "The same without rotation, with 8 bits for outlier channels.",
            OutlierBlocks(),
            "inspired by COMET",
        ),
    ],
    "Sparsity: to see what pruning costs your model": [
        Recipe("wanda-50", "Half of each row dropped, the rest kept as BF16.", Pruned("50%", update=False), "Wanda"),
        Recipe("wanda-2of4", "Two of each four dropped, the rest kept as BF16.", Pruned("2:4", update=False), "Wanda"),
        Recipe("wanda-6of8", "Two of each eight dropped, the rest kept as BF16.", Pruned("6:8", update=False), "Wanda"),
        Recipe("sparsegpt-50", "Half dropped, and the rest adjusted to make up.", Pruned("50%"), "SparseGPT"),
        Recipe("sparsegpt-2of4", "The same, two of each four.", Pruned("2:4"), "SparseGPT"),
        Recipe("sparsegpt-6of8", "The same, two of each eight.", Pruned("6:8"), "SparseGPT"),
        Recipe("sparsegpt-50-q8", "Half dropped, and the rest at 8 bits.", Pruned("50%", 8), "SparseGPT"),
        Recipe("sparsegpt-2of4-q4", "Two of each four dropped, and the rest at 4 bits.", Pruned("2:4", 4), "SparseGPT"),
        Recipe(
            "slidesparse",
            "6:8 at 8 bits, rewritten as a wider 2:4 matrix.",
            Pruned("6:8", 8, slide=True),
            "SlideSparse",
        ),
        Recipe(
            "hybrid-sparse",
            "8 bits, with the less important three quarters of each MLP at 2:4.",
            Rotated(8),
            "inspired by SpenseGPT",
            {"gate": Hybrid(by_inputs=False), "up": Hybrid(by_inputs=False), "down": Hybrid(by_inputs=True)},
            rewrite=SortChannels(),
        ),
        Recipe("slim", "2:4 at 4 bits, corrected by a low-rank term.", Slim(), "SLIM"),
    ],
    "Low rank: for a model whose matrices are near it, or that will be trained again": [
        Recipe(
            "low-rank", "Two 8-bit factors with three quarters of the weights.", LowRank(), "activation-aware factors"
        ),
        Recipe("monarch", "The same budget, with factors for each of 4 x 4 blocks.", Monarch(), "Monarch"),
        Recipe("blast", "The same budget, with bases that the blocks share.", Blast(), "BLAST"),
        Recipe(
            "slicegpt", "8 bits, with a fifth of the residual stream cut away.", Rotated(8), "SliceGPT", rewrite=Slice()
        ),
    ],
}
RECIPES = {recipe.name: recipe for family in FAMILIES.values() for recipe in family}
