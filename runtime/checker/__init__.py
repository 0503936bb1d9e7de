"""The checker: every "certified" rests on this package, and on nothing in the search.

`claims` says what must be shown, `network` and `lines` describe the model, `passes` and `walk` compute bounds, and
`audit` keeps the books. `docs/certificates.md` has the soundness argument, and lists what is trusted.
"""
