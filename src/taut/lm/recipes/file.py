"""Finding a recipe by its name, or reading one from a TOML file. docs/recipes.md describes the file."""

import os
import tomllib
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from taut.errors import InputError
from taut.lm.recipes.catalogue import DEFAULT_RECIPE, RECIPES
from taut.lm.recipes.recipe import TABLES, Recipe, Rule
from taut.store.hub import as_path
from taut.store.text import read_text

_Settings = TypeVar("_Settings")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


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
        recipe = _adjusted(_built_in(settings.pop("recipe", DEFAULT_RECIPE)), settings)
        rules = []
        for number, rule in enumerate(listed, 1):
            place = f"in rule {number}"
            rules.append(_read_rule(_lower_keys(rule), recipe))
    except ValueError as problem:
        raise InputError(f"{path}, {place}: {problem}. Correct the file.") from None
    return replace(recipe, name=path.name, rules=tuple(rules))


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise ValueError("two keys differ only in their case; expected each once")
    return lowered


def _read_rule(settings: dict[str, Any], base: Recipe) -> Rule:
    if not isinstance(layers := settings.pop("layers", None), str):
        raise ValueError(f'layers is {layers!r:.60}; expected a pattern in quotes, like "*.down_proj"')
    recipe = _built_in(settings.pop("recipe")) if "recipe" in settings else base
    if recipe.rewrite and recipe is not base:
        raise ValueError(f"{recipe.name} changes the whole model; expected it only as the recipe at the top")
    _check_known(settings, _settings_of(recipe.method))
    return Rule(layers, _changed(recipe.method, settings))


def _adjusted(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    """Settings at the top reach the methods of the blocks and the rewrite, but not the embedding or the head."""
    blocks = {role: method for role, method in recipe.by_role.items() if role not in TABLES}
    _check_known(settings, recipe_settings(recipe))
    return replace(
        recipe,
        method=_changed(recipe.method, settings),
        by_role={**recipe.by_role, **{role: _changed(method, settings) for role, method in blocks.items()}},
        rewrite=recipe.rewrite and _changed(recipe.rewrite, settings),
    )


def recipe_settings(recipe: Recipe) -> dict[str, Any]:
    blocks = [method for role, method in recipe.by_role.items() if role not in TABLES]
    return _settings_of(recipe.method, *blocks, *filter(None, [recipe.rewrite]))


def _settings_of(*owners: Any) -> dict[str, Any]:
    return {f.name: getattr(owner, f.name) for owner in reversed(owners) for f in fields(owner) if f.repr}


def _check_known(settings: dict[str, Any], known: dict[str, Any]) -> None:
    for key, value in settings.items():
        if key not in known:
            raise ValueError(f"there is no setting {key!r:.60}; this recipe has {', '.join(known)}")
        kind = type(known[key])
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise ValueError(f"{key} is {value!r:.60}; expected {_KINDS[kind]}")


def _changed(owner: _Settings, settings: dict[str, Any]) -> _Settings:
    known = _settings_of(owner)
    return replace(owner, **{key: value for key, value in settings.items() if key in known})  # type: ignore[type-var]
