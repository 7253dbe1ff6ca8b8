# MOVED
from isotrain.data.order import Decisions as Decisions
from isotrain.data.order import LaneState as LaneState
from isotrain.data.order import SourceState as SourceState
