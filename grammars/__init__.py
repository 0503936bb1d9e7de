"""The Lark grammars of both input languages."""
