"""Puts tasks in the order of their bytes in the files."""

from collections.abc import Sequence

from weightlib.lazy.storage import Storage, StoredTensor
from weightlib.runtime.tasks import CopyTask, Task


def survey(tasks: Sequence[Task]) -> tuple[list[Task], list[StoredTensor]]:
    """The tasks in file order, and the stored tensors that they read."""
    reads = [task.sources() for task in tasks]
    positions = list(map(_position, tasks, reads))
    order = sorted(range(len(tasks)), key=positions.__getitem__)
    return [tasks[n] for n in order], [tensor for read in reads for tensor in read]


def _position(task: Task, read: Sequence[StoredTensor]) -> tuple[str, int]:
    if not read or not isinstance(file := read[0].storage, Storage):
        return "", 0
    return file.name, task.copy.view.start if isinstance(task, CopyTask) else read[0].offset
