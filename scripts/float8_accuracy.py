"""Each gradient's error against float32 on a pretrained model, in FP8 here and by torchao's matching recipe.

Every linear layer but the head runs in FP8, however small. Without a GPU, both sides emulate the products.
"""

import argparse
import copy
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from fusionbackend.lowering import transforms
from fusionbackend.lowering.ir.stages import Stage
from fusionbackend.lowering.transforms.float8 import layers
from fusionbackend.lowering.transforms.siblings import merge_siblings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def treat_as_a_large_model() -> None:
    """Take layers of any size, and merge siblings on the CPU too, since they then share their scales."""
    layers._LEAST_WIDTH, layers._gains = 0, lambda *_: True
    stages = transforms.BEFORE_DIFFERENTIATION
    stages[stages.index(Stage("merge_siblings", merge_siblings))] = Stage(
        "merge_siblings",
        lambda program, context: merge_siblings(program, dataclasses.replace(context, fuses=True)),
    )


def by_torchao(model: Any, recipe: str, attention: str) -> Any:
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    twin.set_attn_implementation(attention)
    config = dataclasses.replace(
        Float8LinearConfig.from_recipe_name(f"{recipe}wise"), emulate=DEVICE == "cpu"
    )
    return convert_to_float8_training(twin, module_filter_fn=lambda _, name: name != "lm_head", config=config)


def contenders(model: Any) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """The first of each recipe is the peer. The second differs from it only in last bits."""
    for recipe in layers.RECIPES:
        yield recipe, "torchao", by_torchao(model, recipe, "sdpa")
        yield recipe, "torchao, other attention", by_torchao(model, recipe, "eager")
        options: Any = {"fp8": recipe, "strict": True}
        yield (
            recipe,
            "fusionbackend",
            torch.compile(model, backend="fusionbackend", options=options, dynamic=False),
        )
    yield "bfloat16", "autocast", torch.autocast(DEVICE, torch.bfloat16)(model.__call__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--batches", type=int, default=16, help="each has 512 tokens")
    arguments = parser.parse_args()

    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    if not 0 < arguments.batches <= len(ids) // 512:
        parser.error(f"--batches must be from 1 to {len(ids) // 512}, which is all that the text has")
    batches = ids[: len(ids) // 512 * 512].view(-1, 2, 256).to(DEVICE)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    parameters = list(model.to(DEVICE).parameters())
    treat_as_a_large_model()
    runs = list(contenders(model))

    def results(function: Callable[..., Any], batch: torch.Tensor) -> tuple[float, tuple[torch.Tensor, ...]]:
        loss = function(batch, labels=batch, use_cache=False).loss
        return loss.item(), torch.autograd.grad(loss, parameters)

    squares, losses = torch.zeros(len(runs), len(parameters)), torch.zeros(len(runs))
    for batch in batches[:: len(batches) // arguments.batches][: arguments.batches]:
        exact_loss, exact = results(model, batch)
        for index, (_, _, function) in enumerate(runs):
            loss, gradients = results(function, batch)
            losses[index] += loss / exact_loss - 1
            squares[index] += (
                torch.stack([(a - b).norm() / b.norm() for a, b in zip(gradients, exact)]).cpu() ** 2
            )

    print(f"{len(parameters)} gradients. Errors are relative, as the root mean square over the batches.")
    print(f"{'':38}loss  median error  largest  over torchao: median  largest  above 1.1")
    peers: dict[str, torch.Tensor] = {}
    for (recipe, name, _), errors, loss in zip(runs, (squares / arguments.batches).sqrt(), losses):
        ratios = errors / peers.setdefault(recipe, errors)
        line = (
            f"{recipe:9}{name:25}{loss / arguments.batches:+8.2%}{errors.median():14.3f}{errors.max():9.3f}"
        )
        if peers[recipe] is not errors:
            line += f"{ratios.median():22.2f}{ratios.max():9.2f}{(ratios > 1.1).sum():11}"
        print(line)


if __name__ == "__main__":
    main()
