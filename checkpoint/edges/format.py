from isotrain.checkpoint.edges.state import ASSETS, Best, Checkpoint, Health, Position, RunState, read_checkpoint
from isotrain.checkpoint.store import Damaged, folder_name, list_checkpoints

__all__ = [
    "ASSETS",
    "Best",
    "Checkpoint",
    "Damaged",
    "Health",
    "Position",
    "RunState",
    "folder_name",
    "list_checkpoints",
    "read_checkpoint",
]
