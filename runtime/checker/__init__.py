"""The checker: every "certified" rests on this package, and on nothing in the search.

`claims` says what must be shown, `network` and `lines` describe the model, `passes` and `walk` compute bounds, and
`audit` keeps the books of one proof. `subject` hands out audits, and `ledger` adds up their results. What the search
can see of these is read-only. `docs/certificates.md` has the soundness argument, and lists what is trusted.
"""
