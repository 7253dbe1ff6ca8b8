# MOVED
from isotrain.training.rl.sampler import OpenCache as OpenCache
from isotrain.training.rl.sampler import SlotCache as SlotCache
from isotrain.training.rl.sampler import choose_cache as choose_cache
