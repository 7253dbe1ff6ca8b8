# MOVED
from isotrain.parallel.edges.process import compute_dtype as compute_dtype
from isotrain.parallel.edges.process import expand_segments as expand_segments
from isotrain.parallel.edges.process import keep_freed_memory as keep_freed_memory
from isotrain.parallel.edges.process import own_cores as own_cores
from isotrain.parallel.edges.process import scheduled_garbage_collection as scheduled_garbage_collection
from isotrain.parallel.edges.process import seed_everything as seed_everything
from isotrain.parallel.edges.process import set_up_process as set_up_process
