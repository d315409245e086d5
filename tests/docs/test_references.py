"""What the pages name exists: links, flags, make targets and files."""

import re
import subprocess

import click
import pytest

from docs import pages
from docs.pages import PAGES, ROOT
from trtstack.cli import cli
from trtstack.cli.foreign_flags import table_for

COMMANDS = {name: cli.get_command(None, name) for name in cli.list_commands(None)}
FLAGS_OF_OTHER_PROGRAMS = {
    "--ban-trigrams",
    "--batch-inputs",
    "--count",
    "--depths",
    "--exit-timeout-secs",
    "--migration-limit",
    "--model-control-mode",
    "--questions",
}
FILES_THAT_THE_READER_WRITES = {"seed_oss", "apertus", "xielu"}

each_page = pytest.mark.parametrize("page", PAGES)


def flags_of(*commands):
    nested = [each for command in commands for each in getattr(command, "commands", {}).values()]
    options = [
        p for command in (*commands, *nested) for p in command.params if isinstance(p, click.Option)
    ]
    names = [name for name, command in COMMANDS.items() if command in commands]
    foreign = {f"--{flag}" for name in names for flag in table_for(name)}
    return {"--help", *foreign} | {flag for o in options for flag in (*o.opts, *o.secondary_opts)}


def flags_in(text):
    """Leaves out families of flags, such as `--calib-`."""
    return {flag for flag in re.findall(r"(?<!\S)--[\w-]+", text) if not flag.endswith("-")}


def resolves(link, page):
    file, _, anchor = link.partition("#")
    target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
    return target.exists() and (not anchor or anchor in pages.anchors(target))


@each_page
def test_links_resolve(page):
    local = [link for link in pages.links(page) if "://" not in link]
    assert [link for link in local if not resolves(link, page)] == []


@pytest.mark.parametrize(
    ("index", "folder"), [("README.md", "docs"), ("CONTRIBUTING.md", "docs/internals")]
)
def test_an_index_links_to_every_page(index, folder):
    linked = {link.partition("#")[0] for link in pages.links(index)}
    assert {page for page in PAGES if page.rpartition("/")[0] == folder} - linked == set()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs git's list of the sources")
def test_the_pages_that_the_sources_name_exist():
    search = ["git", "grep", "-Iho", r"docs/[a-z/-]*\.md\(#[a-z-]*\)\?", "--", ":!*.md"]
    named = set(subprocess.check_output(search, cwd=ROOT, text=True).split())
    assert [link for link in named if not resolves(link, "README.md")] == []


@each_page
def test_flags_exist(page):
    lines = [" ".join(example.words) for example in pages.commands(page, "trtstack")]
    for text in lines + pages.code_spans(page):
        if named := re.match(r"trtstack ([a-z]+)", text):
            assert named[1] in COMMANDS, text
            assert flags_in(text) <= flags_of(COMMANDS[named[1]]), text
        elif (first := text.partition(" ")[0]) in COMMANDS:
            assert flags_in(text) <= flags_of(COMMANDS[first]), text
        elif text.startswith("--"):
            assert flags_in(text) <= flags_of(*COMMANDS.values()) | FLAGS_OF_OTHER_PROGRAMS, text


@each_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    for text in [example.text for example in pages.commands(page, "make")] + pages.code_spans(page):
        if named := re.match(r"make((?: [a-z-]+\b)+)", text):
            assert set(named[1].split()) <= targets, text


@each_page
def test_files_exist(page):
    lines = [example.text for example in pages.examples(page) if not example.is_python]
    in_tree = r"(?:benchmarks|builder|cmake|cpp|examples|plugins|python|scripts|tests)/[\w./-]+"
    named = {
        word
        for text in lines + pages.code_spans(page)
        for word in text.split()
        if re.fullmatch(in_tree, word)
    }
    assert {
        (ROOT / p).stem for p in named if not (ROOT / p).exists()
    } <= FILES_THAT_THE_READER_WRITES
