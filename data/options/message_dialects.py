"""Normalises a conversation in any known spelling."""

from isotrain.data.rows.messages import read_parts as read_parts
