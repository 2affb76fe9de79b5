import ast
import re
from pathlib import Path

from jupyter_preempt.commands.tree import preempt
from jupyter_preempt.formats import event_log
from jupyter_preempt.model.limits import PARSERS
from jupyter_preempt.model.options import OPTIONS, PROFILE_ONLY
from jupyter_preempt.model.profiles import load_profiles
from jupyter_preempt.runner.rewrite import compiler, reach, sources

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_every_command_option_and_key_is_in_the_reference():
    commands, profiles = ((ROOT / f"docs/{n}.md").read_text() for n in ("commands", "profiles"))
    assert [name for name in preempt.commands if f"`{name}" not in commands] == []
    assert [option.name for option in OPTIONS if f"`--{option.name}" not in commands] == []
    assert [key.name for key in PROFILE_ONLY if f"`{key.name}`" not in profiles] == []
    assert [name for name in PARSERS if f"`{name}`" not in profiles] == []


def test_links_lead_somewhere():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\(([^)]+)\)", p.read_text())]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        text = (page.parent / (name or page.name)).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
        assert not anchor or anchor in anchors, f"{page.name}: {link}"


def test_the_profiles_shown_can_be_read(folder):
    shown = [t for p in PAGES for t in re.findall(r"```toml\n(.*?)```", p.read_text(), re.DOTALL)]
    assert shown
    for text in shown:
        (folder / "jupyter_preempt.toml").write_text(text)
        assert set(re.findall(r"\[profiles\.(\w+)", text)) <= set(load_profiles().options)


def test_the_loop_on_the_architecture_page_is_rewritten_as_shown():
    before, after = re.findall(r"```python\n(.*?)```", ARCHITECTURE, re.DOTALL)
    tree, source = ast.parse(before), sources.Source("<cell 1>", 1, before, "", "", 0)
    outline, _ = compiler.compile_cell(tree.body, source, reach.Reach([tree]))
    rewritten = ast.unparse(ast.Module(outline.body, []))
    assert re.sub(r"_preempt_(frame|item)_", r"\1", rewritten).replace(
        "_preempt_.", "runtime."
    ) == ast.unparse(ast.parse(after))


def test_the_architecture_page_names_every_event_and_package_and_no_file_that_is_gone():
    package = ROOT / "jupyter_preempt"
    parents = (package, package / "api", package / "runner")
    names = [path.parent.name for parent in parents for path in parent.glob("*/__init__.py")]
    assert [n for n in (*names, *event_log.event_kinds()) if f"`{n}`" not in ARCHITECTURE] == []
    files = re.findall(r"`(\w+/[\w/]+\.py)`", ARCHITECTURE)
    assert files and [f for f in files if not ((package / f).exists() or (ROOT / f).exists())] == []
