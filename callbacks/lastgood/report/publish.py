"""Reads a run's folder, and writes its page."""

import logging
from dataclasses import replace

from lastgood.core import display
from lastgood.report import inventory, summary
from lastgood.report.summary import Summary
from lastgood.storage import history, layout
from lastgood.storage.folder import Folder

log = logging.getLogger("lastgood")


def page(known: Summary) -> tuple[bytes, Summary]:
    """The page, and `known` with the damage that reading the history turned up."""
    # Matplotlib takes half a second to import, and a healthy run never needs it.
    from lastgood.report.page import render

    damage = list(known.damage)
    entries = history.read(known.run, damage.append)
    known = replace(known, damage=damage)
    # A file's name may hold bytes that are not UTF-8.
    return render(known, entries).encode("utf-8", "backslashreplace"), known


def at_halt(run: Folder | None, verified: str | None) -> str | None:
    """Returns the page's path, and never raises. The checkpoint `verified` is not read again."""
    if run is None:
        return None
    try:
        checkpoints = inventory.take(run, "none")
        paths = [saved.path for saved in checkpoints]
        verified = verified and display.url_without_credentials(verified)
        if verified in paths:
            index = paths.index(verified)
            # The search for it passed over any that are newer.
            checkpoints[:index] = [replace(s, status="damaged") for s in checkpoints[:index]]
            checkpoints[index] = replace(checkpoints[index], status="verified")
        run.write(layout.REPORT, page(summary.read(run, checkpoints))[0])
    except Exception as error:
        log.warning("Could not write the report in %s: %r", run, error)
        return None
    return str(run / layout.REPORT)
