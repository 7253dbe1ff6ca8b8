# MOVED
from isotrain.data.options.dialects import BEFORE_AN_INPUT as BEFORE_AN_INPUT
from isotrain.data.options.dialects import CHAT_COLUMNS as CHAT_COLUMNS
from isotrain.data.options.dialects import holds_messages as holds_messages
from isotrain.data.options.dialects import plain_prompt as plain_prompt
from isotrain.data.options.dialects import prompt_messages as prompt_messages
from isotrain.data.options.dialects import to_chat as to_chat
