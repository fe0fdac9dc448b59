"""`import LAYOUT` and `export LAYOUT`."""

import typer

from latentstore.cli.layouts import cosmos, epic, omniavatar, speakervid, turns

commands = typer.Typer()
_imports = typer.Typer(no_args_is_help=True, subcommand_metavar="LAYOUT SOURCE STORE", rich_markup_mode=None)
_exports = typer.Typer(no_args_is_help=True, subcommand_metavar="LAYOUT STORE DEST", rich_markup_mode=None)
commands.add_typer(_imports, name="import", help="Bring the files of an existing training layout into a store.")
commands.add_typer(_exports, name="export", help="Write a store's clips as the files of a training layout.")

_imports.command("omniavatar")(omniavatar.import_omniavatar)
_imports.command("speakervid")(speakervid.import_speakervid)
_imports.command("epic")(epic.import_epic)
_exports.command("omniavatar")(omniavatar.export_omniavatar)
_imports.command("cosmos")(cosmos.import_cosmos)
_imports.command("turns")(turns.import_turns)
