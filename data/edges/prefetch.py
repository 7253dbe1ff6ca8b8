# MOVED
from isotrain.data.edges.tail import Prefetcher as Prefetcher
