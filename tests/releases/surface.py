"""What programs are written against: routes, the workers' messages, commands and Python names."""

import inspect
from collections.abc import Iterator

import typer

import gpufleet
from gpufleet import wire

_TO_SERVER = ("Enrolment", "Sync", "Claim")
_TO_WORKER = ("Enrolled", "SyncReply", "Order", "Readiness")
_CEILINGS, _FLOORS = (
    ("maximum", "maxLength", "maxItems"),
    ("minimum", "exclusiveMinimum", "minLength", "minItems"),
)


def messages(module=wire):
    names = (*_TO_SERVER, *_TO_WORKER)
    return {
        "protocol": module.PROTOCOL,
        **{name: getattr(module, name).model_json_schema() for name in names},
    }


def names():
    """Each command with each of its options and arguments, and each method with each of its parameters."""
    from gpufleet.cli.main import app

    def of_command(path, command):
        yield path
        for place, parameter in enumerate(command.params):
            options = [word for word in (*parameter.opts, *parameter.secondary_opts) if word.startswith("-")]
            yield from (f"{path} {word}" for word in options or [f"argument {place}"])
        for name, below in getattr(command, "commands", {}).items():
            yield from of_command(f"{path} {name}", below)

    functions = {
        f"Client.{name}": one for name, one in inspect.getmembers(gpufleet.Client, inspect.isfunction)
    }
    functions = {name: one for name, one in functions.items() if "._" not in name} | {
        "Client": gpufleet.Client
    }
    return sorted(
        [
            *of_command("gpufleet", typer.main.get_command(app)),
            *(f"gpufleet.{name}" for name in gpufleet.__all__),
            *(
                f"{name}({'*' if one.kind == one.KEYWORD_ONLY else place}: {one.name})"
                for name, function in functions.items()
                for place, one in enumerate(inspect.signature(function).parameters.values())
            ),
        ]
    )


def breaks_in_messages(old, new) -> Iterator[str]:
    for name in (*_TO_SERVER, *_TO_WORKER):
        yield from Comparison(old[name], new[name], closed=True).of(
            name, old[name], new[name], name in _TO_SERVER
        )


def breaks_in_routes(old, new) -> Iterator[str]:
    compare = Comparison(old, new, closed=False).of
    for path, methods in old["paths"].items():
        for method, was in methods.items():
            where = f"{method.upper()} {path}"
            if not (now := new["paths"].get(path, {}).get(method)):
                yield f"{where} is gone"
                continue
            if now["operationId"] != was["operationId"]:
                yield f"{where} has another operationId, from which generated clients take their names"
            yield from compare(where, _inputs(was), _inputs(now), sent=True)
            yield from compare(f"{where} answers", _answers(was), _answers(now), sent=False)


def _body(part):
    return part.get("content", {}).get("application/json", {}).get("schema", {})


def _inputs(route):
    given, body = route.get("parameters", []), route.get("requestBody", {})
    properties = {one["name"]: one["schema"] for one in given} | ({"body": _body(body)} if body else {})
    required = [one["name"] for one in given if one.get("required")] + ["body"] * bool(body.get("required"))
    return {"properties": properties, "required": required}


def _answers(route):
    return {"properties": {status: _body(answer) for status, answer in route["responses"].items()}}


class Comparison:
    """What was `sent` must still be taken, and what was answered must still be understood."""

    def __init__(self, old, new, closed):
        self._old, self._new = old, new
        self._closed = closed
        """Whether a new value of an enum in an answer is a break."""

    def of(self, where, was, now, sent) -> Iterator[str]:
        was, now = _choices(self._old, was), _choices(self._new, now)
        for one in was if sent else now:
            others = [
                other for other in (now if sent else was) if other.get("type") in (None, one.get("type"))
            ]
            tries = [
                list(self._alike(where, *((one, other) if sent else (other, one)), sent)) for other in others
            ]
            yield from min(
                tries, key=len, default=[f"{where}: {one.get('type')} is {'refused' if sent else 'new'}"]
            )

    def _alike(self, where, was, now, sent) -> Iterator[str]:
        narrow, wide = (was, now) if sent else (now, was)
        if (
            "enum" in wide
            and (sent or self._closed)
            and not set(narrow.get("enum", [None])) <= set(wide["enum"])
        ):
            yield f"{where}: its values have changed"
        for key in (*_CEILINGS, *_FLOORS) if sent else ():
            if key in now and (
                key not in was or (now[key] < was[key] if key in _CEILINGS else now[key] > was[key])
            ):
                yield f"{where}: its {key} is tighter"
        for name in sorted(set(wide.get("required", ())) - set(narrow.get("required", ()))):
            yield f"{where}.{name} is {'newly required' if sent else 'no longer always there'}"
        for name, schema in was.get("properties", {}).items():
            if name in now.get("properties", {}):
                yield from self.of(f"{where}.{name}", schema, now["properties"][name], sent)
            else:
                yield f"{where}.{name} is gone"
        for key in ("items", "additionalProperties"):
            if isinstance(was.get(key), dict) and isinstance(now.get(key), dict):
                yield from self.of(f"{where}[]", was[key], now[key], sent)


def _choices(document, schema):
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        return _choices(document, target)
    # An allOf here has one part: a model that is given a default.
    parts = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    return [one for part in parts for one in _choices(document, part)] if parts else [schema]
