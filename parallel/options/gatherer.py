# MOVED
from isotrain.parallel.collectives import ObjectGatherer as ObjectGatherer
