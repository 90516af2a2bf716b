"""Conversations: templates, messages, tools, grammars and the parsing of replies."""
