# MOVED
from isotrain.data.rows.formats import Chat as Chat
from isotrain.data.rows.formats import Message as Message
from isotrain.data.rows.formats import other_keys as other_keys
