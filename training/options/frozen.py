# MOVED
from isotrain.training.options.objectives import Reference as Reference
from isotrain.training.options.objectives import teacher_layout as teacher_layout
