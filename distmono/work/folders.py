"""Work folders, from which a stopped command resumes."""

from collections.abc import Collection

from distmono.files import storage
from distmono.work.fingerprints import is_work_name


def clear_work(folder: str, also: Collection[str] = ()) -> None:
    """Remove distmono's work from `folder`, and then the folder if nothing else is in it.

    That work is whatever `work_name` named, any unfinished write, and the names in `also`.
    """
    own = [
        name
        for name in storage.entries(folder)
        if is_work_name(name) or storage.is_draft(name) or name in also
    ]
    storage.each(storage.remove, [storage.join(folder, name) for name in own])
    storage.remove_if_empty(folder)
