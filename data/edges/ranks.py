# MOVED
from isotrain.data.files.manifest import OneRank as OneRank
