# MOVED
from isotrain.tasks.tools.plan import Meter as Meter
