# MOVED
from isotrain.checkpoint.edges.run import COMPLETIONS as COMPLETIONS
from isotrain.checkpoint.edges.run import METRICS as METRICS
from isotrain.checkpoint.edges.run import SAMPLES as SAMPLES
from isotrain.checkpoint.edges.state import read_record as read_record
