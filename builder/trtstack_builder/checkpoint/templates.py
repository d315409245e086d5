"""Finds a model's chat templates, and refuses one that could never be rendered."""

from pathlib import PurePosixPath

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from trtstack_builder.checkpoint.config import Config
from trtstack_builder.checkpoint.small_files import SmallFiles
from trtstack_builder.errors import BuildError, Notify

DEFAULT = "chat_template.jinja"
_FIELD = "chat_template"


def read_templates(
    files: SmallFiles, settings: Config, notify: Notify
) -> tuple[dict[str, str], Config]:
    """The engine's template file, if it has one, and the settings that hold any others.

    Template files replace all that the settings have. A processor's chat_template.json comes last.
    """
    names = [*files.folder.names("additional_chat_templates/*.jinja"), DEFAULT]
    texts = {name: text for name in names if (text := files.text(name)) is not None}
    for name, text in texts.items():
        _check(text, name, notify)
    if not texts:
        holder = settings if settings.get(_FIELD) else files.json("chat_template.json")
        for text in _saved_templates(holder):
            _check(text, f"{holder.file}'s {_FIELD}", notify)
        saved = holder.get(_FIELD)
        return {}, settings.with_fields(chat_template=saved) if saved else settings
    fields = {name: value for name, value in settings.fields.items() if name != _FIELD}
    if list(texts) != [DEFAULT]:
        fields[_FIELD] = [
            {"name": "default" if name == DEFAULT else PurePosixPath(name).stem, "template": text}
            for name, text in texts.items()
        ]
    return {DEFAULT: texts[DEFAULT]} if DEFAULT in texts else {}, Config(fields, file=settings.file)


def _saved_templates(holder: Config) -> list[str]:
    saved = holder.get(_FIELD) or {}
    if isinstance(saved, str):
        return [saved]
    try:
        named = saved if isinstance(saved, dict) else {e["name"]: e["template"] for e in saved}
        if all(isinstance(text, str) for entry in named.items() for text in entry):
            return list(named.values())
    except (KeyError, TypeError):
        pass
    raise holder.error(_FIELD, "is neither text nor a list of named templates")


class _GenerationTag(jinja2.ext.Extension):
    """transformers' one addition to Jinja's grammar."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Checker(jinja2.sandbox.SandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})  # or compiling would work out huge constants


def _check(template: str, place: str, notify: Notify) -> None:
    try:
        _Checker(extensions=[_GenerationTag, jinja2.ext.loopcontrols]).from_string(template)
    except jinja2.TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {error.message}"
    except (SyntaxError, RecursionError, ValueError) as error:  # from the Python that Jinja makes
        problem = str(error)
    else:
        if "{" not in template:
            notify(f"{place} has no Jinja in it, so it gives every chat the same prompt")
        if template.strip():
            return
        problem = "it is empty"
    raise BuildError(
        f"{place} is not a chat template ({problem}): mend it, or name other files with --tokenizer"
    )
