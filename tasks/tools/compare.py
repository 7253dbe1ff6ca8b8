# MOVED
from isotrain.tasks.tools.curves import OF_THE_MACHINE as OF_THE_MACHINE
from isotrain.tasks.tools.curves import compare as compare
from isotrain.tasks.tools.curves import compare_exactly as compare_exactly
