"""Prints docs/keys.md: each key's type from the schema, with its default and meaning from base.yml."""

import re

from maxtext.configs.files import CONFIGS
from maxtext.configs.schema import Config

HEAD = """# Keys

`python scripts/key_reference.py > docs/keys.md` writes this page from the schema and from
[`base.yml`](../configs/base.yml). A key without a remark goes with the one above it, or means what it does in MaxText.
[Configuration](configuration.md) says how to set them."""
NAMES = {"integer": "whole number", "string": "text", "boolean": "true, false", "object": "map", "null": "auto"}
BOUNDS = {"minimum": "≥", "ge": "≥", "exclusiveMinimum": ">", "gt": ">", "maximum": "≤", "le": "≤"}
BOUNDS |= {"exclusiveMaximum": "<", "lt": "<", "multipleOf": "in steps of", "multiple_of": "in steps of"}


def takes(schema: dict) -> str:
    """Describes in words the values that a key's JSON schema allows."""
    if "$ref" in schema:
        return "map"
    if "anyOf" in schema:
        return " or ".join(map(takes, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(choice or '""' for choice in schema["enum"])
    if "items" in schema:
        return f"list of {takes(schema['items'])}"
    bounds = (f"{sign} {schema[name]}" for name, sign in BOUNDS.items() if abs(schema.get(name, 2**31)) < 2**31)
    return " ".join([NAMES.get(schema["type"], schema["type"]), *bounds])


def page() -> str:
    """Returns the text of docs/keys.md."""
    types, lines = Config.model_json_schema()["properties"], [HEAD]
    for line in re.sub(r"\n +# ", " ", (CONFIGS / "base.yml").read_text(encoding="utf-8")).splitlines():
        if section := re.fullmatch(r"# ---- (.*?)\.? ----", line):
            title = re.sub(r"\(docs/(\w+\.md)", r"([\1](\1)", section[1])
            lines += [f"\n## {title}\n", "| Key | Default | Takes | |\n|---|---|---|---|"]
        elif entry := re.fullmatch(r"(\w+): (.*?)(?: +# (.*))?", line):
            key, default, meaning = entry.groups("")
            meaning = re.sub(r"([*|<])", r"\\\1", meaning)
            kind = takes(types[key]).replace("auto", "none") if default == "none" else takes(types[key])
            lines.append(f"| `{key}` | `{default}` | {kind} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
