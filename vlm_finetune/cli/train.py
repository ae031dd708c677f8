"""`train`."""

import argparse
import json

from vlm_finetune.cli.libraries import load_libraries
from vlm_finetune.cli.train_flags import add_train_flags, resolve_recipe

SUMMARY = "Fine-tune a model; with neither --recipe nor --dataset, the quickstart"

add_arguments = add_train_flags


def run(arguments: argparse.Namespace) -> int:
    from vlm_finetune.recipe import build_settings, to_json

    recipe = resolve_recipe(arguments)
    settings = build_settings(recipe, check_conflicts=arguments.print_recipe)
    if arguments.print_recipe:
        print(json.dumps(to_json(recipe), indent=2, ensure_ascii=False))
        return 0
    load_libraries(arguments)
    from vlm_finetune.training.run import train

    return train(settings, to_json(recipe))
