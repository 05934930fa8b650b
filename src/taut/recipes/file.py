"""Find a recipe by its name, or read one from a TOML file. docs/recipes.md describes the file."""

import os
import tomllib
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from taut.errors import InputError
from taut.recipes.catalogue import DEFAULT_RECIPE, RECIPES
from taut.recipes.recipe import TABLES, Recipe, Rule
from taut.recipes.settings import check_settings, with_settings
from taut.store.hub import as_path
from taut.store.text import read_text

_BASE_RECIPE = "q4"  # A file that names no recipe starts from this one, whose settings such files were written for.


def find_recipe(name: object) -> Recipe:
    if isinstance(name, os.PathLike) or (isinstance(name, str) and name.lower().endswith(".toml")):
        return read_recipe(as_path("The recipe", name))
    try:
        return _built_in(name)
    except ValueError as problem:
        raise InputError(f"There is {problem}, or give a .toml file.") from None


def _built_in(name: object) -> Recipe:
    if isinstance(name, str) and name.lower() in RECIPES:
        return RECIPES[name.lower()]
    near = get_close_matches(str(name).lower()[:60], RECIPES) or [DEFAULT_RECIPE]
    raise ValueError(f"no recipe {name!r:.60}. Choose one that `taut recipes` lists, such as {' or '.join(near)}")


def read_recipe(path: Path) -> Recipe:
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as problem:
        raise InputError(f"{path} is not valid TOML: {problem}. Correct the file.") from None
    if not table:
        raise InputError(f'{path} is empty. Give at least a line like recipe = "{DEFAULT_RECIPE}".')
    place = "at the top"
    try:
        settings = _lower_keys(table)
        listed = settings.pop("rules", [])
        if not isinstance(listed, list) or not all(isinstance(rule, dict) for rule in listed):
            raise ValueError("rules is not a list of tables; begin each rule with a line [[rules]]")
        recipe = _adjusted(_built_in(settings.pop("recipe", _BASE_RECIPE)), settings)
        rules = []
        for number, rule in enumerate(listed, 1):
            place = f"in rule {number}"
            rules.append(_read_rule(_lower_keys(rule), recipe))
    except ValueError as problem:
        base = "" if "recipe" in map(str.lower, table) else f" It names no recipe, and so starts from {_BASE_RECIPE}."
        raise InputError(f"{path}, {place}: {problem}.{base} Correct the file.") from None
    return replace(recipe, name=path.name, rules=tuple(rules))


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise ValueError("two keys differ only in their case; expected each once")
    return lowered


def _read_rule(settings: dict[str, Any], base: Recipe) -> Rule:
    layers = settings.pop("layers", None)
    if not isinstance(layers, str):
        raise ValueError(f'layers is {layers!r:.60}; expected a pattern in quotes, like "*.down_proj"')
    if not settings:
        raise ValueError("nothing is said about these layers; expected a recipe or a setting")
    recipe = _built_in(settings.pop("recipe")) if "recipe" in settings else None
    if recipe and recipe.rewrite and not recipe.rewrite.is_optional and recipe.name != base.name:
        raise ValueError(f"{recipe.name} changes the whole model; expected it only as the recipe at the top")
    return Rule(layers, recipe, settings)


def _adjusted(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """Apply the settings at the top of a file. They skip an embedding or a head that has a method of its own."""
    check_settings(settings, recipe.settings())
    reached = {role: m for role, m in recipe.by_role.items() if role not in TABLES or m is recipe.method}
    return replace(
        recipe,
        method=with_settings(recipe.method, settings),
        by_role={**recipe.by_role, **{role: with_settings(method, settings) for role, method in reached.items()}},
        rewrite=recipe.rewrite and with_settings(recipe.rewrite, settings),
    )
