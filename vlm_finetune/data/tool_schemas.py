"""Reads the JSON Schema of a tool's parameters."""

from typing import Any

_DEEPEST_REFERENCE = 4


def allowed_kinds(schema: Any) -> set[str]:
    """Return the JSON types that a schema allows, as far as strings and null go."""
    if not isinstance(schema, dict):
        return set()
    named = str(schema.get("type"))
    values = [*(schema.get("enum") or ()), *([schema["const"]] if "const" in schema else [])]
    kinds = {"string"} if "str" in named or any(isinstance(value, str) for value in values) else set()
    kinds |= {"null"} if "null" in named or None in values else set()
    return kinds.union(
        *(allowed_kinds(option) for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key) or ())
    )


def resolved(schema: Any, root: dict[str, Any], depth: int = 0) -> Any:
    """Return a parameter's schema with its `$ref`s to the tool's own definitions replaced, a few levels deep."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return schema
    if isinstance(schema.get("$ref"), str):
        definitions = root.get("$defs") or root.get("definitions") or {}
        return resolved(definitions.get(schema["$ref"].rpartition("/")[2]), root, depth + 1)
    lists = {key: schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)}
    return schema | {key: [resolved(option, root, depth + 1) for option in options] for key, options in lists.items()}


def with_required_nulls(value: Any, schema: Any, root: Any) -> Any:
    """Return the value with a null for each missing key that the schema requires and allows to be null.

    `root` is the schema of all parameters, which has the definitions that a `$ref` names.
    """
    schema = resolved(schema, root)
    if not isinstance(schema, dict):
        return value
    options = [option for option in schema.get("anyOf") or () if option != {"type": "null"}]
    if len(options) == 1:  # an optional object is written as that object or null
        schema = options[0] if isinstance(options[0], dict) else {}
    if isinstance(value, list):
        return [with_required_nulls(item, schema.get("items"), root) for item in value]
    properties, required = schema.get("properties"), schema.get("required")
    if not (isinstance(value, dict) and isinstance(properties, dict)):
        return value
    value = {key: with_required_nulls(item, properties.get(key), root) for key, item in value.items()}
    missing = [key for key in properties if isinstance(required, list) and key in required and key not in value]
    nulls = {key: None for key in missing if "null" in allowed_kinds(resolved(properties[key], root))}
    if not nulls:
        return value
    return {key: value.get(key) for key in properties if key in value or key in nulls} | value
