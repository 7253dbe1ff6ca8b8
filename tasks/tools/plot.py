# MOVED
from isotrain.tasks.tools.curves import plot as plot
